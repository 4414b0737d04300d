sennit_layer(native
  SOURCES copier.cpp core.cpp messages.cpp names.cpp plan.cpp regions.cpp shared_region.cpp transfers.cpp
  USES sennit_api)

add_library(sennit SHARED $<TARGET_OBJECTS:sennit_native>)
add_library(Sennit::sennit ALIAS sennit)
target_link_libraries(sennit PRIVATE sennit_api)
target_include_directories(sennit INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:include>)
target_compile_features(sennit INTERFACE cxx_std_20)
target_link_options(sennit PRIVATE LINKER:--as-needed LINKER:--no-undefined LINKER:-Bsymbolic-functions
                                   LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(sennit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
