sennit_layer(link SOURCES channel.cpp USES sennit_wire sennit_memory)
