# Builds inside Sennit's tree, and by itself against an installed Sennit.
cmake_minimum_required(VERSION 3.25)
project(PingPong LANGUAGES CXX)

if(NOT TARGET Sennit::sennit)
  find_package(Sennit 0.1 REQUIRED)
endif()
add_executable(ping_pong ping_pong.cpp)
target_link_libraries(ping_pong PRIVATE Sennit::sennit)
