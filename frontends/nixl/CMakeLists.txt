# The command reads NIXL's release too.
sennit_layer(nixl SOURCES release.cpp)

add_library(plugin_SENNIT MODULE loader.cpp)
target_link_libraries(plugin_SENNIT PRIVATE sennit_nixl ${CMAKE_DL_LIBS})
set_target_properties(plugin_SENNIT PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/nixl)
install(TARGETS plugin_SENNIT DESTINATION lib/nixl)

add_library(sennit-nixl MODULE back_end.cpp blocks.cpp failure.cpp)
target_link_libraries(sennit-nixl PRIVATE sennit_nixl sennit Threads::Threads)
set_target_properties(sennit-nixl PROPERTIES UNITY_BUILD ${SENNIT_UNITY} INSTALL_RPATH $ORIGIN)
add_dependencies(sennit-nixl plugin_SENNIT)
install(TARGETS sennit-nixl DESTINATION lib)

foreach(module plugin_SENNIT sennit-nixl)
  target_link_options(${module} PRIVATE LINKER:--no-undefined
                                        LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endforeach()
