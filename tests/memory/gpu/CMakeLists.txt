# sennit_gpu_support gives any suite device memory, backed by the doubles. A program that is not built here gets
# them from LD_PRELOAD=BUILD/gpu-doubles/libcuda.so.1 (or libhsa-runtime64.so.1).
set(doubles ${PROJECT_BINARY_DIR}/gpu-doubles)

add_library(sennit_gpu_support STATIC support.cpp)
target_include_directories(sennit_gpu_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(sennit_gpu_support PRIVATE SENNIT_DOUBLES="${doubles}")
target_link_libraries(sennit_gpu_support PUBLIC sennit_memory PRIVATE ${CMAKE_DL_LIBS})

add_library(sennit_gpu_board OBJECT doubles/board.cpp)
set(cuda_library cuda)
set(cuda_sources doubles/cuda.cpp doubles/cuda_streams.cpp doubles/cuda_virtual.cpp doubles/ptx.cpp)
set(hsa_sources doubles/hsa.cpp)
set(hsa_library hsa-runtime64)
foreach(vendor cuda hsa)
  if(TARGET sennit_${vendor}_headers)
    add_library(sennit_${vendor}_double SHARED ${${vendor}_sources})
    target_link_libraries(sennit_${vendor}_double PRIVATE sennit_gpu_board sennit_${vendor}_headers)
    # LeakSanitizer can crash on the dynamic thread storage of a library that was loaded at run time.
    target_compile_options(sennit_${vendor}_double PRIVATE -ftls-model=initial-exec)
    set_target_properties(sennit_${vendor}_double PROPERTIES OUTPUT_NAME ${${vendor}_library} SOVERSION 1
                                                             UNITY_BUILD ${SENNIT_UNITY} LIBRARY_OUTPUT_DIRECTORY ${doubles})
    target_link_libraries(sennit_gpu_support PRIVATE sennit_${vendor}_headers)
    add_dependencies(sennit_gpu_support sennit_${vendor}_double)
  endif()
endforeach()

add_library(sennit_outdated_cuda SHARED doubles/outdated_cuda.cpp)
set_target_properties(sennit_outdated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                      LIBRARY_OUTPUT_DIRECTORY ${doubles}/outdated)

add_library(sennit_hip_double SHARED doubles/hip.cpp)
target_compile_options(sennit_hip_double PRIVATE -ftls-model=initial-exec)
set_target_properties(sennit_hip_double PROPERTIES OUTPUT_NAME amdhip64 LIBRARY_OUTPUT_DIRECTORY ${doubles})

sennit_test(gpu_test SOURCES backend_test.cpp cache_test.cpp memory_test.cpp stream_test.cpp transfer_test.cpp trouble_test.cpp
            USES sennit_gpu_support sennit_runtime sennit_os LABELS gpu)
set_target_properties(gpu_test PROPERTIES UNITY_BUILD ON) # GoogleTest's headers are most of the work.
add_dependencies(gpu_test sennit_hip_double sennit_outdated_cuda)
set(programs gpu_test)

if(TARGET sennit-fi)
  sennit_test(gpu_fabric_test SOURCES fabric_test.cpp
              USES sennit_gpu_support sennit_runtime provider_harness strict-fi LABELS gpu)
  target_compile_definitions(gpu_fabric_test PRIVATE RAIL_FOLDER="$<TARGET_FILE_DIR:strict-fi>")
  list(APPEND programs gpu_fabric_test)
endif()

# What kit/assemble takes.
add_custom_target(gpu_kit_programs)
add_dependencies(gpu_kit_programs ${programs} gpu_bench)
