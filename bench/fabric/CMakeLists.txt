add_executable(floors floors.cpp)
target_link_libraries(floors PRIVATE Threads::Threads)

if(TARGET sennit-fi)
  add_executable(fabric_bench fabric_bench.cpp)
  target_link_libraries(fabric_bench PRIVATE provider_harness)
  add_executable(rules_bench rules_bench.cpp)
  target_link_libraries(rules_bench PRIVATE provider_harness)
endif()
