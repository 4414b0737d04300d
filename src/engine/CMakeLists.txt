sennit_layer(engine
  SOURCES arithmetic.cpp atomic.cpp credit.cpp device_sink.cpp device_source.cpp devices.cpp engine.cpp matcher.cpp mover.cpp operation.cpp
          output.cpp receive.cpp rma.cpp send.cpp
  USES sennit_transport_contract)
