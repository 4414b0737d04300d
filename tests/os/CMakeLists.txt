sennit_test(os_test SOURCES pager_test.cpp path_watch_test.cpp USES sennit_os LABELS unit)
