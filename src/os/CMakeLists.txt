sennit_layer(os
  SOURCES barrier.cpp descriptor.cpp interfaces.cpp mapping.cpp path_watch.cpp poller.cpp process.cpp resolver.cpp
          pager.cpp socket.cpp thread.cpp
  USES sennit_base)
