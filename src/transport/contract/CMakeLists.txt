sennit_layer(transport/contract SOURCES channel.cpp link.cpp USES sennit_wire sennit_memory)
# Private, so that the engine can include channel.hpp but not the operating system's layer.
target_link_libraries(sennit_transport_contract PRIVATE sennit_os)
