sennit_layer(wire SOURCES address.cpp greeting.cpp USES sennit_base PkgConfig::sodium)
