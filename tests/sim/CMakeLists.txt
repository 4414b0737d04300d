sennit_test(sim_test
  SOURCES sim_test.cpp accesses.cpp link.cpp messages.cpp support.cpp world.cpp
  USES sennit_engine)
set_target_properties(sim_test PROPERTIES UNITY_BUILD ${SENNIT_UNITY})
sennit_test(wire_test SOURCES wire_test.cpp USES sennit_engine sennit_links_connect sennit_links_shm)
