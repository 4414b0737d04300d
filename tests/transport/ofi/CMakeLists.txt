if(NOT TARGET sennit_transport_ofi)
  return()
endif()

set(strict_folder ${PROJECT_BINARY_DIR}/rail-double)
add_library(strict-fi SHARED strict/discovery.cpp strict/objects.cpp strict/transfers.cpp)
target_link_libraries(strict-fi PRIVATE PkgConfig::libfabric ${CMAKE_DL_LIBS})
set_target_properties(strict-fi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${strict_folder}
                                           INTERPROCEDURAL_OPTIMIZATION OFF)

sennit_test(rail_cache_test SOURCES cache_test.cpp USES sennit sennit_gpu_support strict-fi
            LABELS rail unraced ENVIRONMENT FI_PROVIDER_PATH=${strict_folder})
sennit_test(rail_test SOURCES link_test.cpp trouble_test.cpp endpoint_test.cpp failover_test.cpp lease_test.cpp
            USES link_contract provider_harness sennit_transport_ofi sennit_gpu_support strict-fi
            LABELS rail ENVIRONMENT FI_PROVIDER_PATH=${strict_folder})
set_target_properties(strict-fi rail_test PROPERTIES UNITY_BUILD ON)

# The provider's own tests with every peer behind a NIC. The double serves one process, and the longest cases
# say nothing about a link.
set(cases "Link/Messages.*:Link/Memory.*:Link/Atomics.*:Link/Waiting.*-*Gibibytes*:*NoWakeUpIsLost*")
function(provider_test_over rail label)
  add_test(NAME provider_test_over_${rail}
           COMMAND ${PROJECT_SOURCE_DIR}/tools/testhost $<TARGET_FILE:provider_test> --gtest_brief=1 ${ARGN})
  set_tests_properties(provider_test_over_${rail} PROPERTIES LABELS ${label} TIMEOUT 400
    ENVIRONMENT "SENNIT_TEST_LINK=ofi;FI_SENNIT_RAIL=${rail};FI_PROVIDER_PATH=${strict_folder}")
endfunction()
provider_test_over(strict-efa-direct rail --gtest_filter=${cases})
provider_test_over(tcp links --gtest_filter=Link/Processes.*:${cases})

# A test under the newest libfabric too, since its providers keep other rules than the system's.
set(newest 2.6)
set(newest_folder ${PROJECT_BINARY_DIR}/libfabric-${newest})
function(test_with_newest name host)
  add_test(NAME ${name}_with_libfabric_${newest}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/needs-libfabric ${newest} ${newest_folder}
                   ${PROJECT_SOURCE_DIR}/tools/${host} env LD_PRELOAD=${newest_folder}/lib/libfabric.so.1 ${ARGN})
  set_tests_properties(${name}_with_libfabric_${newest} PROPERTIES LABELS rdma TIMEOUT 600 SKIP_RETURN_CODE 77
                                                                   ENVIRONMENT SOFT_ROCE_TIMEOUT=420)
endfunction()
test_with_newest(rail_test testhost FI_PROVIDER_PATH=${strict_folder} $<TARGET_FILE:rail_test> --gtest_brief=1)
test_with_newest(native_test testhost $<TARGET_FILE:native_test> --gtest_brief=1 --gtest_filter=Nic/*)
test_with_newest(link_contract_test testhost SENNIT_TEST_RAIL=tcp $<TARGET_FILE:link_contract_test> --gtest_brief=1)
test_with_newest(provider_test_over_tcp testhost SENNIT_TEST_LINK=ofi FI_SENNIT_RAIL=tcp $<TARGET_FILE:provider_test>
                 --gtest_brief=1 --gtest_filter=Link/Processes.*:${cases})

if(MPI_C_FOUND)
  add_test(NAME rail_mpi_test COMMAND ${PROJECT_SOURCE_DIR}/tools/twohosts python3 -B
                                      ${CMAKE_CURRENT_SOURCE_DIR}/mpi_test.py ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE})
  set_tests_properties(rail_mpi_test PROPERTIES LABELS links TIMEOUT 400)

  add_test(NAME soft_roce_test COMMAND ${PROJECT_SOURCE_DIR}/tools/with-soft-roce
                                       ${CMAKE_CURRENT_SOURCE_DIR}/nic-suite ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE})
  set_tests_properties(soft_roce_test PROPERTIES LABELS rdma TIMEOUT 480 ENVIRONMENT SOFT_ROCE_TIMEOUT=420)
  add_executable(outage outage.c)
  target_link_libraries(outage PRIVATE MPI::MPI_C sennit)
  set(outage FI_SENNIT_LINKS=ofi,tcp FI_SENNIT_INTERFACES=lo FI_SENNIT_PEER_TIMEOUT=8s $<TARGET_FILE:sennit_command> run
             ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe -n 2 $<TARGET_FILE:outage>)
  add_test(NAME rail_outage_test COMMAND ${PROJECT_SOURCE_DIR}/tools/testhost env FI_SENNIT_RAIL=tcp ${outage}
           "ip address del 10.77.0.1/24 dev test0" "stands in" "ip address add 10.77.0.1/24 dev test0" "works again")
  set_tests_properties(rail_outage_test PROPERTIES LABELS links TIMEOUT 300)
  # Soft-RoCE connects nobody again once its link has been down. A new address only ends its open connections.
  add_test(NAME soft_roce_outage_test COMMAND ${PROJECT_SOURCE_DIR}/tools/with-soft-roce env ${outage}
           "ip link set roce0 address 02:00:00:00:00:02" "works again" "ip link set roce0 down" "stands in"
           "ip link set roce0 up" "NIC")
  set_tests_properties(soft_roce_outage_test PROPERTIES LABELS rdma TIMEOUT 360 ENVIRONMENT SOFT_ROCE_TIMEOUT=300)
  test_with_newest(soft_roce_test with-soft-roce
                   ${CMAKE_CURRENT_SOURCE_DIR}/nic-suite ${PROJECT_BINARY_DIR} ${MPIEXEC_EXECUTABLE})
endif()
