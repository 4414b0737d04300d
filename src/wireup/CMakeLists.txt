sennit_layer(wireup
  SOURCES connector.cpp dialer.cpp itinerary.cpp key_file.cpp listeners.cpp privacy.cpp refuser.cpp
  USES sennit_transport_contract sennit_os)
