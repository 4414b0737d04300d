sennit_test(native_test SOURCES native_test.cpp USES sennit)
if(TARGET sennit_transport_ofi)
  target_compile_definitions(native_test PRIVATE SENNIT_HAS_OFI)
endif()
