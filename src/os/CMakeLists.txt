sennit_layer(os SOURCES barrier.cpp descriptor.cpp interfaces.cpp mapping.cpp poller.cpp process.cpp socket.cpp USES sennit_base)
