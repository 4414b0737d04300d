# Builds inside Sennit's tree, and by itself against an installed Sennit.
cmake_minimum_required(VERSION 3.25)
project(Pages LANGUAGES C)

if(NOT TARGET Sennit::sennit)
  find_package(Sennit 0.1 REQUIRED)
endif()
add_executable(pages pages.c)
set_target_properties(pages PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(pages PRIVATE Sennit::sennit)
