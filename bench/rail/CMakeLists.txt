if(TARGET sennit-fi)
  add_executable(rail_bench rail_bench.cpp)
  target_link_libraries(rail_bench PRIVATE provider_harness sennit)
endif()
