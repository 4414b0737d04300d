sennit_test(unit_test SOURCES base_test.cpp USES sennit_base sennit_memory LABELS unit)
