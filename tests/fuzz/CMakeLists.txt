# Other builds only describe these files to the linters. `make test-fuzz` builds them with clang.
add_executable(fuzz EXCLUDE_FROM_ALL frames.cpp shm.cpp targets.cpp tcp.cpp ticket.cpp)
target_link_libraries(fuzz PRIVATE sennit_engine sennit_wireup sennit_transport_shm sennit_transport_tcp)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
# The handle is all in a header, so its layer need not be built.
target_include_directories(fuzz PRIVATE $<TARGET_PROPERTY:sennit_capi,INTERFACE_INCLUDE_DIRECTORIES>
                                        ${PROJECT_SOURCE_DIR}/tests)
