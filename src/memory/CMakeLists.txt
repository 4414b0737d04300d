include(${PROJECT_SOURCE_DIR}/cmake/Devices.cmake)

set(sources buffer.cpp copies.cpp device_memory.cpp library.cpp path.cpp placement.cpp pull.cpp staging.cpp
            staging_pool.cpp ticket.cpp window.cpp)
if(TARGET sennit_cuda_headers)
  list(APPEND sources cuda/api.cpp cuda/driver.cpp)
  list(APPEND vendors sennit_cuda_headers)
endif()
if(TARGET sennit_hsa_headers)
  list(APPEND sources rocm/api.cpp rocm/driver.cpp)
  list(APPEND vendors sennit_hsa_headers)
endif()

sennit_layer(memory SOURCES ${sources} USES sennit_base)
# Private, so that the engine above still cannot include the operating system's layer.
target_link_libraries(sennit_memory PRIVATE sennit_os ${vendors} ${CMAKE_DL_LIBS})
