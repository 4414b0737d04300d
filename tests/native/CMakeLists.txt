sennit_test(native_test SOURCES native_test.cpp USES sennit)
