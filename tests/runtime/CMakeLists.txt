sennit_test(runtime_test SOURCES spin_test.cpp USES sennit_runtime LABELS unit)
