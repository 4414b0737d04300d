sennit_layer(links/common SOURCES link.cpp USES sennit_link sennit_os)
