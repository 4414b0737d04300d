if(NOT TARGET sennit-fi)
  return()
endif()

# Endpoints through libfabric's public API. It loads this build's provider, with no variable to set.
add_library(provider_harness STATIC harness.cpp)
target_include_directories(provider_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(provider_harness PUBLIC PkgConfig::libfabric Threads::Threads)
target_compile_definitions(provider_harness PRIVATE PROVIDER_FOLDER="${PROJECT_BINARY_DIR}/lib/libfabric")
add_dependencies(provider_harness sennit-fi)

sennit_test(provider_test SOURCES atomics_test.cpp endpoints_test.cpp memory_test.cpp messages_test.cpp
                                  waiting_test.cpp
            USES provider_harness LABELS provider)
set_target_properties(provider_test PROPERTIES UNITY_BUILD ON) # GoogleTest's headers are most of the work.

add_executable(fast_path fast_path.cpp)
target_link_libraries(fast_path PRIVATE provider_harness)
if(CMAKE_BUILD_TYPE STREQUAL Release AND SENNIT_LTO AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  sennit_script_test(fast_path_test.py LABELS provider)
endif()
