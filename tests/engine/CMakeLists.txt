sennit_test(sim_test
  SOURCES sim_test.cpp accesses.cpp link.cpp messages.cpp support.cpp world.cpp
  USES sennit_engine)
set_target_properties(sim_test PROPERTIES UNITY_BUILD ${SENNIT_UNITY})
