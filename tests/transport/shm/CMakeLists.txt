sennit_test(shm_test SOURCES await_test.cpp chooser_test.cpp loan_test.cpp reminder_test.cpp USES sennit_transport_shm LABELS unit)
sennit_test(ring_test SOURCES ring_test.cpp USES sennit_transport_shm)
