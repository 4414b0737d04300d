sennit_test(os_test SOURCES path_watch_test.cpp USES sennit_os LABELS unit)
