sennit_layer(transport/self SOURCES self_link.cpp USES sennit_transport_contract sennit_os)
