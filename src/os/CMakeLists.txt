sennit_layer(os SOURCES descriptor.cpp mapping.cpp poller.cpp USES sennit_base)
