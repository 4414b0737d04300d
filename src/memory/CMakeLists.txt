include(${PROJECT_SOURCE_DIR}/cmake/Devices.cmake)

set(sources buffer.cpp copy_job.cpp shared_region.cpp gpu/copies.cpp gpu/device_memory.cpp gpu/library.cpp gpu/path.cpp placement.cpp gpu/pull.cpp gpu/staging.cpp
            gpu/staging_pool.cpp gpu/ticket.cpp gpu/window.cpp)
list(APPEND sources gpu/arrays.cpp gpu/backends.cpp gpu/host_check.cpp)
if(TARGET sennit_cuda_headers)
  list(APPEND sources gpu/cuda/api.cpp gpu/cuda/driver.cpp)
  list(APPEND vendors sennit_cuda_headers)
endif()
if(TARGET sennit_hsa_headers)
  list(APPEND sources gpu/rocm/api.cpp gpu/rocm/driver.cpp)
  list(APPEND vendors sennit_hsa_headers)
endif()

sennit_layer(memory SOURCES ${sources} USES sennit_base)
# Private, so that the engine above still cannot include the operating system's layer.
target_link_libraries(sennit_memory PRIVATE sennit_os ${vendors} ${CMAKE_DL_LIBS})
