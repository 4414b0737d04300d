sennit_test(base_test SOURCES base_test.cpp USES sennit_memory LABELS unit)
