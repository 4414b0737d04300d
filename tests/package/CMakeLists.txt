set(testhost ${PROJECT_SOURCE_DIR}/tools/testhost)
add_test(NAME package_deb COMMAND ${testhost} ${CMAKE_CURRENT_SOURCE_DIR}/deb ${PROJECT_BINARY_DIR})
add_test(NAME bench_command COMMAND ${testhost} ${CMAKE_CURRENT_SOURCE_DIR}/bench-command $<TARGET_FILE:sennit_command>)
set_tests_properties(package_deb bench_command PROPERTIES TIMEOUT 300)
