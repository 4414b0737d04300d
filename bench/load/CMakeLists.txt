if(TARGET sennit-fi)
  add_executable(load_bench load_bench.cpp)
  target_link_libraries(load_bench PRIVATE provider_harness)
endif()
