if(NOT libfabric_FOUND)
  return()
endif()

sennit_layer(transport/ofi
  SOURCES bulk.cpp discovery.cpp exposures.cpp failover.cpp flow.cpp lanes.cpp leases.cpp lessor.cpp library.cpp nics.cpp
          ofi_channel.cpp ofi_link.cpp packets.cpp posts.cpp record_socket.cpp rail.cpp registry.cpp route_table.cpp topology.cpp transfer.cpp
          transfers.cpp
  USES sennit_transport_contract sennit_os)
target_compile_definitions(sennit_transport_ofi PUBLIC SENNIT_HAS_OFI)

# libfabric and hwloc are loaded at run time, so only their headers are used here.
target_include_directories(sennit_transport_ofi SYSTEM PUBLIC ${libfabric_INCLUDE_DIRS})
target_link_libraries(sennit_transport_ofi PRIVATE ${CMAKE_DL_LIBS})
pkg_check_modules(hwloc QUIET hwloc>=2.0)
if(hwloc_FOUND)
  target_include_directories(sennit_transport_ofi SYSTEM PRIVATE ${hwloc_INCLUDE_DIRS})
  target_compile_definitions(sennit_transport_ofi PRIVATE SENNIT_HAS_HWLOC)
else()
  message(STATUS "Building without hwloc: the NIC link will not know which NIC is nearest")
endif()
