sennit_test(wireup_test SOURCES key_file_test.cpp USES sennit_wireup LABELS unit)
