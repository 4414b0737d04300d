find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS STABLE_ABI src/arguments.cpp src/module.cpp src/requests.cpp)
target_sources(_native PRIVATE src/logging.cpp src/regions.cpp src/reports.cpp src/storage_hold.cpp src/transfers.cpp)
set_target_properties(_native PROPERTIES EXCLUDE_FROM_ALL ON UNITY_BUILD ${SENNIT_UNITY})
get_target_property(nanobind_library _native LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ${SENNIT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_native PRIVATE sennit_internal)
# The wheel brings the library along.
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
# A RUNPATH would hide conda's library folder, and PyTorch would then meet the system's older libstdc++.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)
if(SKBUILD)
  set_target_properties(_native PROPERTIES EXCLUDE_FROM_ALL OFF)
  install(TARGETS _native DESTINATION .)
endif()

# With its Python files beside it, the package can be imported from BUILD/python.
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/sennit)
file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS sennit/*.py sennit/*.pyi)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/sennit)
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${PROJECT_BINARY_DIR}/python/${file} SYMBOLIC)
endforeach()
