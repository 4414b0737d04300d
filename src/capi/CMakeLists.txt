sennit_layer(capi
  SOURCES boundary.cpp completions.cpp core.cpp descriptions.cpp drain.cpp heirs.cpp messages.cpp names.cpp
          peer_events.cpp peers.cpp peer_waits.cpp receives.cpp regions.cpp requests.cpp streams.cpp transfers.cpp
  USES sennit_runtime)

# The one copy of every layer so far.
get_property(layers GLOBAL PROPERTY SENNIT_LAYERS)
list(TRANSFORM layers REPLACE .+ "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(sennit SHARED ${objects})
add_library(Sennit::sennit ALIAS sennit)
target_link_libraries(sennit PRIVATE sennit_runtime)
target_include_directories(sennit INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:include>)
target_compile_features(sennit INTERFACE cxx_std_20)
configure_file(exports.map.in exports.map @ONLY)
target_link_options(sennit PRIVATE LINKER:--as-needed LINKER:--no-undefined LINKER:-Bsymbolic-functions
                                   LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
# OpenSSL keeps pointers into it, for each thread's end and for the exit.
target_link_options(sennit PRIVATE LINKER:-z,nodelete)
if(SKBUILD)
  # A process may also load the system's library, through libfabric, and that one may have other links built in.
  set_target_properties(sennit PROPERTIES OUTPUT_NAME sennit-python)
else()
  set_target_properties(sennit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

# For the front ends of this tree: the shared library with the headers of its layers.
add_library(sennit_internal INTERFACE)
target_link_libraries(sennit_internal INTERFACE sennit fmt::fmt Threads::Threads)
target_include_directories(sennit_internal INTERFACE $<TARGET_PROPERTY:sennit_runtime,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(sennit_internal INTERFACE $<TARGET_PROPERTY:sennit_runtime,INTERFACE_COMPILE_DEFINITIONS>)
