sennit_layer(api
  SOURCES background.cpp directory.cpp gate.cpp waiting.cpp worker.cpp worker_peers.cpp
  USES sennit_engine sennit_links_connect sennit_links_self sennit_links_shm sennit_links_tcp
       $<TARGET_NAME_IF_EXISTS:sennit_links_ofi>)
target_compile_definitions(sennit_api PRIVATE SENNIT_RESTLESS=$<BOOL:${SENNIT_RESTLESS}>)
