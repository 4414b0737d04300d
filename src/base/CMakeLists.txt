sennit_layer(base SOURCES arena.cpp error.cpp ip.cpp log.cpp settings.cpp text.cpp USES fmt::fmt Threads::Threads)
target_include_directories(sennit_base PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(sennit_base PUBLIC SENNIT_VERSION="${PROJECT_VERSION}")
