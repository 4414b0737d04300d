find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

sennit_layer(cli SOURCES doctor.cpp doctor_trials.cpp info.cpp launch.cpp run.cpp setup.cpp
             USES sennit sennit_api $<TARGET_NAME_IF_EXISTS:sennit_provider> nlohmann_json::nlohmann_json)

add_executable(sennit_command main.cpp)
set_target_properties(sennit_command PROPERTIES OUTPUT_NAME sennit INSTALL_RPATH $ORIGIN/../lib)
target_link_libraries(sennit_command PRIVATE sennit_cli CLI11::CLI11)
install(TARGETS sennit_command)

# Parsing and printing run once, and optimising their libraries would be the longest step of the build.
set_source_files_properties(doctor.cpp main.cpp info.cpp PROPERTIES COMPILE_OPTIONS "-O0;-fno-lto")
