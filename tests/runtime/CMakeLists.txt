sennit_test(runtime_test SOURCES peering_test.cpp spin_test.cpp USES sennit_runtime LABELS unit)
