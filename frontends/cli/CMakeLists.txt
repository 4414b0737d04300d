# A Python package can do without the command.
if(NOT SKBUILD)
  set(required REQUIRED)
endif()
find_package(CLI11 ${required})
find_package(nlohmann_json ${required})
if(NOT CLI11_FOUND OR NOT nlohmann_json_FOUND)
  return()
endif()

sennit_layer(cli SOURCES bench.cpp bypass.cpp doctor.cpp doctor_trials.cpp info.cpp launch.cpp nixl.cpp run.cpp setup.cpp
             USES sennit_internal sennit_nixl sennit_openmpi_variables $<TARGET_NAME_IF_EXISTS:sennit_libfabric>
                  nlohmann_json::nlohmann_json)

# The measurements are optimised, and go through the shared library as a user's program would.
add_library(sennit_bench_cases STATIC bench_cases.cpp)
target_include_directories(sennit_bench_cases PRIVATE ${PROJECT_BINARY_DIR}/layers/cli)
target_link_libraries(sennit_bench_cases PRIVATE sennit_internal)
target_link_libraries(sennit_cli PUBLIC sennit_bench_cases)

add_executable(sennit_command main.cpp)
set_target_properties(sennit_command PROPERTIES OUTPUT_NAME sennit INSTALL_RPATH $ORIGIN/../lib)
target_link_libraries(sennit_command PRIVATE sennit_cli CLI11::CLI11)
# It has the provider's headers, but must start where there is no libfabric.
target_link_options(sennit_command PRIVATE LINKER:--as-needed)
add_dependencies(sennit_command sennit-openmpi) # `sennit run` would take the slower way without it.
install(TARGETS sennit_command)

# Parsing and printing run once, and optimising their libraries would be the longest step of the build.
set_source_files_properties(bench.cpp doctor.cpp main.cpp info.cpp nixl.cpp PROPERTIES COMPILE_OPTIONS "-O0;-fno-lto")
