sennit_layer(transport/tcp
  SOURCES lanes.cpp stream.cpp tcp_channel.cpp tcp_channel_lanes.cpp tcp_link.cpp
  USES sennit_transport_contract sennit_os)
