if(NOT TARGET sennit-fi)
  return()
endif()

sennit_test(failure_test SOURCES daemons_test.cpp dials_test.cpp encryption_test.cpp limits_test.cpp peers_test.cpp
            places_test.cpp relay.cpp silence_test.cpp stage.cpp streams_test.cpp
            USES provider_harness sennit sennit_os sennit_wire LABELS failure TIMEOUT 600)
target_compile_definitions(failure_test PRIVATE CAP_FLOWS="${PROJECT_SOURCE_DIR}/bench/cap-flows")
set_target_properties(failure_test PROPERTIES UNITY_BUILD ON) # GoogleTest's headers are most of the work.

sennit_script_test(doctor_test.py LABELS failure cli)
