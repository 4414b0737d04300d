sennit_layer(links/common SOURCES link.cpp USES sennit_link sennit_os)
sennit_layer(links/self SOURCES self_link.cpp USES sennit_links_common)
sennit_layer(links/shm SOURCES attach.cpp handshake.cpp shm_channel.cpp shm_link.cpp USES sennit_links_common)
sennit_layer(links/tcp SOURCES tcp_channel.cpp tcp_link.cpp USES sennit_links_common)
