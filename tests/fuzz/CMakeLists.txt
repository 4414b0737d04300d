if(NOT TARGET sennit_transport_ofi)
  return()
endif()

# Other builds only describe these files to the linters. `make test-fuzz` builds them with clang.
add_executable(fuzz EXCLUDE_FROM_ALL frames.cpp nic.cpp shm.cpp targets.cpp tcp.cpp ticket.cpp)
target_link_libraries(fuzz PRIVATE sennit_engine sennit_wireup sennit_transport_ofi sennit_transport_shm
                                   sennit_transport_tcp strict-fi)
target_compile_definitions(fuzz PRIVATE SENNIT_RAIL_DOUBLE="$<TARGET_FILE_DIR:strict-fi>")
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
# The handle is all in a header, so its layer need not be built.
target_include_directories(fuzz PRIVATE $<TARGET_PROPERTY:sennit_capi,INTERFACE_INCLUDE_DIRECTORIES>
                                        ${PROJECT_SOURCE_DIR}/tests)
