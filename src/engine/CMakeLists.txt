sennit_layer(engine
  SOURCES access_server.cpp arithmetic.cpp credit.cpp engine.cpp held_messages.cpp matcher.cpp message_receiver.cpp
          message_sender.cpp operation_table.cpp overlap.cpp peer.cpp pending.cpp plan.cpp receipts.cpp
          remote_access.cpp scheduler.cpp send_queue.cpp movers/device_mover.cpp movers/device_pull.cpp movers/device_sink.cpp
          movers/device_source.cpp movers/mapped_mover.cpp movers/movers.cpp movers/stream_mover.cpp
          movers/one_sided_mover.cpp
  USES sennit_transport_contract)
