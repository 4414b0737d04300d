# Other builds only describe these files to the linters. `make test-fuzz` builds them with clang.
add_executable(fuzz EXCLUDE_FROM_ALL frames.cpp targets.cpp)
target_link_libraries(fuzz PRIVATE sennit_engine sennit_wireup sennit_transport_tcp)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
# The ring and the handle are all in headers, so their layers need not be built.
foreach(layer sennit_transport_shm sennit_capi)
  target_include_directories(fuzz PRIVATE $<TARGET_PROPERTY:${layer},INTERFACE_INCLUDE_DIRECTORIES>)
endforeach()
