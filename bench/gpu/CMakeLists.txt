add_executable(gpu_bench gpu_bench.cpp)
target_link_libraries(gpu_bench PRIVATE sennit_gpu_support sennit_runtime)

# Against the doubles this only shows that it runs, takes the paths that it names and moves the right bytes.
if(TARGET sennit_cuda_headers OR TARGET sennit_hsa_headers)
  add_test(NAME gpu_bench COMMAND ${PROJECT_SOURCE_DIR}/tools/testhost $<TARGET_FILE:gpu_bench>)
  set_tests_properties(gpu_bench PROPERTIES LABELS gpu TIMEOUT 180)
endif()
