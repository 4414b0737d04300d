sennit_layer(memory SOURCES buffer.cpp placement.cpp USES sennit_base)
# Private, so that the engine above still cannot include the operating system's layer.
target_link_libraries(sennit_memory PRIVATE sennit_os ${CMAKE_DL_LIBS})
