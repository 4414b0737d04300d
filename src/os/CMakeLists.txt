sennit_layer(os
  SOURCES barrier.cpp descriptor.cpp interfaces.cpp mapping.cpp poller.cpp process.cpp resolver.cpp socket.cpp thread.cpp
  USES sennit_base)
