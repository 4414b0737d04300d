if(NOT TARGET sennit-fi OR NOT MPI_C_FOUND)
  return()
endif()

foreach(program collectives idle jobs loss messages partitions receives results sessions survivors threads unfit windows)
  add_executable(mpi_${program} ${program}.c)
  target_link_libraries(mpi_${program} PRIVATE MPI::MPI_C Threads::Threads)
endforeach()
if(TARGET sennit_cuda_headers)
  add_executable(mpi_devices devices.c)
  target_link_libraries(mpi_devices PRIVATE MPI::MPI_C sennit_cuda_headers sennit_cuda_double)
endif()
sennit_script_test(mpi_test.py LABELS mpi)
set_tests_properties(mpi_test PROPERTIES RUN_SERIAL ON) # Its ranks spin on every core.
