sennit_test(unit_test SOURCES base_test.cpp chooser_test.cpp loan_test.cpp placement_test.cpp spin_test.cpp
            USES sennit_api sennit_base sennit_memory sennit_links_shm sennit_links_tcp LABELS unit)
