sennit_test(wire_test SOURCES wire_test.cpp USES sennit_engine sennit_transport_shm)
