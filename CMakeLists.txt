cmake_minimum_required(VERSION 3.25)
project(Sennit VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Moves data between processes: any memory, any peer, one endpoint")

option(SENNIT_TESTS "Build the tests and benchmarks" OFF)
option(SENNIT_LIBFABRIC "Build the provider and the NIC link if libfabric is there" ON)
option(SENNIT_WERROR "Treat warnings as errors" OFF)
set(SENNIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Layers.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
if(SENNIT_LIBFABRIC)
  pkg_check_modules(libfabric IMPORTED_TARGET libfabric>=1.17)
endif()
if(NOT libfabric_FOUND)
  message(STATUS "Building without libfabric: the provider and the NIC link are left out")
endif()

add_subdirectory(src)
if(SENNIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
