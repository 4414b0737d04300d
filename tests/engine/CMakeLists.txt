sennit_test(sim_test
  SOURCES sim_test.cpp accesses.cpp link.cpp messages.cpp metered_heap.cpp support.cpp world.cpp
  USES sennit_engine LABELS unraced)
# These start threads, which the metered heap does not allow.
sennit_test(movers_test SOURCES revocation_test.cpp transfers_test.cpp link.cpp support.cpp
            USES sennit_engine sennit_gpu_support LABELS unraced)
set_target_properties(sim_test movers_test PROPERTIES UNITY_BUILD ${SENNIT_UNITY})
