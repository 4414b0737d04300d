sennit_layer(wire SOURCES address.cpp greeting.cpp USES sennit_tls PkgConfig::sodium)
