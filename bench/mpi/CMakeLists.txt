# The driver compiles its own copies for each MPI. These keep the files under the compiler's and linter's eyes.
if(MPI_C_FOUND)
  add_library(mpibench OBJECT mpibench.c ranks.c)
  target_link_libraries(mpibench PRIVATE MPI::MPI_C)
endif()
