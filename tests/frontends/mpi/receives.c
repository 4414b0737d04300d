// Rank 0 posts a million receives before rank 1 sends anything, and reaps none until all have been sent.
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1000000 };
static int values[COUNT];
static MPI_Request requests[COUNT];

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  // The barrier's messages would otherwise be matched against every one of the receives.
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  for (int i = 0; rank == 0 && i < COUNT; i++) MPI_Irecv(&values[i], 1, MPI_INT, 1, 0, comm, &requests[i]);
  MPI_Barrier(MPI_COMM_WORLD);
  for (int i = 0; rank == 1 && i < COUNT; i++) MPI_Send(&i, 1, MPI_INT, 0, 0, comm);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    int right = 0;
    while (right < COUNT && values[right] == right) right++;
    printf("%d receives are right\n", right);
  }
  MPI_Comm_free(&comm);
  return MPI_Finalize();
}
