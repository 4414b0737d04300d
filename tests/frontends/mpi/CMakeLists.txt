if(NOT TARGET sennit-fi OR NOT MPI_C_FOUND)
  return()
endif()

foreach(program loss receives results survivors threads)
  add_executable(mpi_${program} ${program}.c)
  target_link_libraries(mpi_${program} PRIVATE MPI::MPI_C Threads::Threads)
endforeach()
sennit_script_test(mpi_test.py LABELS mpi)
set_tests_properties(mpi_test PROPERTIES RUN_SERIAL ON) # Its ranks spin on every core.
