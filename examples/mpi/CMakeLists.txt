if(MPI_C_FOUND)
  add_executable(mpi_tour tour.c)
  target_link_libraries(mpi_tour PRIVATE MPI::MPI_C)
endif()
