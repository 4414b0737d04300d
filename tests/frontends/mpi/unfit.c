// Stands for an Open MPI that was built with other options: its windows are larger.
#include "checks.h"

extern size_t ompi_win_t_class[8];

int main(int count, char** arguments) {
  enum { SIZE_FIELD = 7 };
  ompi_win_t_class[SIZE_FIELD] += 8;
  MPI_Init(&count, &arguments);
  begin_checks();
  CHECK(ranks > 1);
  return end_checks();
}
