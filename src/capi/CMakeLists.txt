sennit_layer(capi
  SOURCES boundary.cpp completions.cpp core.cpp descriptions.cpp messages.cpp names.cpp peer_events.cpp peers.cpp
          receives.cpp regions.cpp requests.cpp transfers.cpp
  USES sennit_runtime)

add_library(sennit SHARED $<TARGET_OBJECTS:sennit_capi>)
add_library(Sennit::sennit ALIAS sennit)
target_link_libraries(sennit PRIVATE sennit_runtime)
target_include_directories(sennit INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:include>)
target_compile_features(sennit INTERFACE cxx_std_20)
target_link_options(sennit PRIVATE LINKER:--as-needed LINKER:--no-undefined LINKER:-Bsymbolic-functions
                                   LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(sennit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
