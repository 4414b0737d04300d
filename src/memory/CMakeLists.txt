sennit_layer(memory SOURCES buffer.cpp USES sennit_base)
