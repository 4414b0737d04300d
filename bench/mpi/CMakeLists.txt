# The driver compiles its own copy for each MPI. This one keeps the file under the compiler's and linter's eyes.
if(MPI_C_FOUND)
  add_library(mpibench OBJECT mpibench.c)
  target_link_libraries(mpibench PRIVATE MPI::MPI_C)
endif()
