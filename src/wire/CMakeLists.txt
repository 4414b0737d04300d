sennit_layer(wire SOURCES frame.cpp USES sennit_base PkgConfig::sodium)
