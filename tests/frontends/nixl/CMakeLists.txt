# The rest of this folder needs NIXL, and runs against the wheel: see tests/package/python.
sennit_test(nixl_test SOURCES threads_test.cpp USES sennit_nixl ${CMAKE_DL_LIBS} Threads::Threads)
target_compile_definitions(nixl_test PRIVATE BACK_END="$<TARGET_FILE:sennit-nixl>")
add_dependencies(nixl_test sennit-nixl)
