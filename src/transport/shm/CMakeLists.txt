sennit_layer(transport/shm
  SOURCES attach.cpp chooser.cpp handshake.cpp loan.cpp one_sided.cpp samplers.cpp shm_channel.cpp shm_link.cpp
  USES sennit_transport_contract sennit_os)
