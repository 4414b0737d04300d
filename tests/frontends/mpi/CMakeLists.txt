if(NOT TARGET sennit-fi OR NOT MPI_C_FOUND)
  return()
endif()

add_executable(mpi_threads threads.c)
target_link_libraries(mpi_threads PRIVATE MPI::MPI_C Threads::Threads)
sennit_script_test(mpi_test.py LABELS mpi)
set_tests_properties(mpi_test PROPERTIES RUN_SERIAL ON) # Its ranks spin on every core.
