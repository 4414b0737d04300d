if(libfabric_FOUND)
  add_subdirectory(libfabric)
endif()
if(NOT SKBUILD) # A wheel has no command, so building one needs none of its libraries.
  add_subdirectory(cli)
endif()
if(SENNIT_PYTHON)
  add_subdirectory(python)
endif()
