find_package(GTest REQUIRED)

# All that the sanitizer builds compile and run.
add_custom_target(googletest_programs)

# sennit_test(NAME SOURCES file... USES target... [LABELS label...] [TIMEOUT seconds] [ENVIRONMENT A=B...])
#
# One GoogleTest program, run as one CTest test on a private host (a network namespace of its own).
function(sennit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "TIMEOUT" "SOURCES;USES;LABELS;ENVIRONMENT")
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 400)
  endif()
  add_executable(${name} ${test_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${test_USES} GTest::gtest_main)
  # Test code is mostly run once, so the time to compile it matters more than its speed.
  target_compile_options(${name} PRIVATE -O0)
  # These are slow under ThreadSanitizer, and show it nothing that others do not.
  if(SENNIT_SANITIZE MATCHES thread AND "unraced" IN_LIST test_LABELS)
    return()
  endif()
  add_dependencies(googletest_programs ${name})
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tools/testhost $<TARGET_FILE:${name}> --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS "googletest;${test_LABELS}" TIMEOUT ${test_TIMEOUT}
                                          ENVIRONMENT "${test_ENVIRONMENT}")
endfunction()

# sennit_script_test(FILE [LABELS label...])
#
# One Python unittest file, run on a private host in the release build. It finds the build in $SENNIT_BUILD.
function(sennit_script_test file)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "LABELS")
  get_filename_component(name ${file} NAME_WE)
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tools/testhost python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  set_tests_properties(${name} PROPERTIES LABELS "${test_LABELS}" TIMEOUT 600
                                          ENVIRONMENT SENNIT_BUILD=${PROJECT_BINARY_DIR})
endfunction()

sennit_add_folders(${CMAKE_CURRENT_SOURCE_DIR})
