sennit_test(tls_test SOURCES session_test.cpp USES sennit_tls OpenSSL::SSL)
