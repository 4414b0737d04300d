sennit_test(ring_test SOURCES ring_test.cpp USES sennit_links_shm)
