sennit_test(runtime_test SOURCES waiting_test.cpp peering_test.cpp spin_test.cpp USES sennit_runtime LABELS unit)
