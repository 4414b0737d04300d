include(${PROJECT_SOURCE_DIR}/cmake/Devices.cmake)

set(sources buffer.cpp copy_job.cpp placement.cpp region.cpp shared_job.cpp shared_region.cpp)
foreach(name arrays atlas backends batches copies device_memory exporter gates host_check importer library path pull staging
             staging_pool window)
  list(APPEND sources gpu/${name}.cpp)
endforeach()
if(TARGET sennit_cuda_headers)
  list(APPEND sources gpu/cuda/api.cpp gpu/cuda/driver.cpp gpu/cuda/mappings.cpp gpu/cuda/stream.cpp)
  list(APPEND vendors sennit_cuda_headers)
endif()
if(TARGET sennit_hsa_headers)
  list(APPEND sources gpu/rocm/api.cpp gpu/rocm/driver.cpp gpu/rocm/hip.cpp gpu/rocm/signals.cpp)
  list(APPEND vendors sennit_hsa_headers)
endif()

sennit_layer(memory SOURCES ${sources} USES sennit_base)
# Private, so that the engine above still cannot include the operating system's layer.
target_link_libraries(sennit_memory PRIVATE sennit_os ${vendors} ${CMAKE_DL_LIBS})
