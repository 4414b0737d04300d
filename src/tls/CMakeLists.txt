sennit_layer(tls SOURCES library.cpp session.cpp USES sennit_base)
target_link_libraries(sennit_tls PRIVATE OpenSSL::SSL)
target_compile_definitions(sennit_tls PRIVATE SENNIT_OWN_OPENSSL=$<BOOL:${OPENSSL_USE_STATIC_LIBS}>)
