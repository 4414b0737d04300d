sennit_test(native_test SOURCES native_test.cpp USES sennit)
if(TARGET sennit_transport_ofi)
  target_compile_definitions(native_test PRIVATE SENNIT_HAS_OFI)
endif()
sennit_test(c_test SOURCES c_test.cpp c_order_test.cpp c_peers_test.cpp c_reports_test.cpp c_segments_test.cpp
                           c_transfers_test.cpp USES sennit)

add_executable(c_fast_path fast_path.c)
target_link_libraries(c_fast_path PRIVATE sennit)
if(CMAKE_BUILD_TYPE STREQUAL Release AND SENNIT_LTO AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  sennit_script_test(c_fast_path_test.py)
endif()
