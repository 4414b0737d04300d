sennit_layer(links/common SOURCES link.cpp USES sennit_link sennit_os)
sennit_layer(links/connect SOURCES connector.cpp key_file.cpp listeners.cpp USES sennit_links_common)
sennit_layer(links/self SOURCES self_link.cpp USES sennit_links_common)
sennit_layer(links/shm SOURCES attach.cpp chooser.cpp handshake.cpp loan.cpp loan_chooser.cpp shm_channel.cpp
                               shm_link.cpp USES sennit_links_common)
sennit_layer(links/tcp SOURCES lanes.cpp tcp_channel.cpp tcp_channel_lanes.cpp tcp_link.cpp USES sennit_links_common)
add_subdirectory(ofi)
