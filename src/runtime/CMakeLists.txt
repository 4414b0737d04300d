sennit_layer(runtime
  SOURCES biased_lock.cpp dials.cpp directory.cpp peering.cpp progress_thread.cpp waiting.cpp worker.cpp
          worker_peers.cpp
  USES sennit_engine sennit_wireup sennit_transport_self sennit_transport_shm sennit_transport_tcp
       $<TARGET_NAME_IF_EXISTS:sennit_transport_ofi>)
target_compile_definitions(sennit_runtime PRIVATE SENNIT_RESTLESS=$<BOOL:${SENNIT_RESTLESS}>)
