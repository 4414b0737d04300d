if(NOT libfabric_FOUND)
  return()
endif()

sennit_layer(links/ofi
  SOURCES bulk.cpp discovery.cpp flow.cpp library.cpp nics.cpp ofi_channel.cpp ofi_link.cpp rail.cpp
          switchboard.cpp topology.cpp
  USES sennit_links_common)
target_compile_definitions(sennit_links_ofi PUBLIC SENNIT_HAS_OFI)

# libfabric and hwloc are loaded at run time, so only their headers are used here.
target_include_directories(sennit_links_ofi SYSTEM PUBLIC ${libfabric_INCLUDE_DIRS})
target_link_libraries(sennit_links_ofi PRIVATE ${CMAKE_DL_LIBS})
pkg_check_modules(hwloc QUIET hwloc>=2.0)
if(hwloc_FOUND)
  target_include_directories(sennit_links_ofi SYSTEM PRIVATE ${hwloc_INCLUDE_DIRS})
  target_compile_definitions(sennit_links_ofi PRIVATE SENNIT_HAS_HWLOC)
else()
  message(STATUS "Building without hwloc: the NIC link will not know which NIC is nearest")
endif()
