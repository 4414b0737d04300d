sennit_test(tcp_test SOURCES placement_test.cpp USES sennit_transport_tcp LABELS unit)
