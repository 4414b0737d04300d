sennit_test(unit_test SOURCES base_test.cpp chooser_test.cpp loan_test.cpp
            USES sennit_base sennit_memory sennit_links_shm LABELS unit)
