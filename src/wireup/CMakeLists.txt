sennit_layer(wireup
  SOURCES connector.cpp key_file.cpp listeners.cpp
  USES sennit_transport_contract sennit_os)
