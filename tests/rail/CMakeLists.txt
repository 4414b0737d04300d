if(NOT TARGET sennit_links_ofi)
  return()
endif()

set(strict_folder ${PROJECT_BINARY_DIR}/rail-double)
add_library(strict-fi SHARED strict/objects.cpp strict/transfers.cpp)
target_link_libraries(strict-fi PRIVATE PkgConfig::libfabric ${CMAKE_DL_LIBS})
set_target_properties(strict-fi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${strict_folder}
                                           INTERPROCEDURAL_OPTIMIZATION OFF)

sennit_test(rail_test SOURCES link_test.cpp USES link_contract sennit_links_ofi sennit_gpu_support strict-fi
            LABELS rail ENVIRONMENT FI_PROVIDER_PATH=${strict_folder})
