# The cases, for any program that has links to run them on.
add_library(link_contract OBJECT contract.cpp one_sided.cpp site.cpp)
target_include_directories(link_contract PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(link_contract PUBLIC sennit_transport_contract sennit_os GTest::gtest)
target_compile_options(link_contract PRIVATE -O0)
set_target_properties(link_contract PROPERTIES UNITY_BUILD ON)

sennit_test(link_contract_test SOURCES links_test.cpp
            USES link_contract sennit_transport_self sennit_transport_shm sennit_transport_tcp
                 $<TARGET_NAME_IF_EXISTS:sennit_transport_ofi> LABELS links)
