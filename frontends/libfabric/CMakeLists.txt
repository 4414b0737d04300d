sennit_layer(libfabric
  SOURCES address_vector.cpp atomic.cpp completion_queue.cpp counter.cpp domain.cpp endpoint.cpp entry.cpp
          event_queue.cpp info.cpp messages.cpp names.cpp registration.cpp rma.cpp
  USES sennit_internal sennit_openmpi_variables PkgConfig::libfabric)
target_compile_definitions(sennit_libfabric PRIVATE SENNIT_VERSION_MAJOR=${PROJECT_VERSION_MAJOR}
                                                   SENNIT_VERSION_MINOR=${PROJECT_VERSION_MINOR})
# libfabric 2 deprecates names that programs written for 1.17 still pass.
target_compile_options(sennit_libfabric PUBLIC -Wno-deprecated-declarations)

add_library(sennit-fi MODULE $<TARGET_OBJECTS:sennit_libfabric>)
target_link_libraries(sennit-fi PRIVATE sennit_internal PkgConfig::libfabric)
# It stays loaded, since libfabric unloads a provider while a program's threads may still be inside it.
target_link_options(sennit-fi PRIVATE LINKER:-z,nodelete LINKER:--as-needed LINKER:--no-undefined
                                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(sennit-fi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/libfabric
                                           INSTALL_RPATH $ORIGIN/..)
install(TARGETS sennit-fi DESTINATION lib/libfabric)
