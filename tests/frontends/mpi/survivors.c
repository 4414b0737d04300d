// Under Open MPI's fault tolerance, the last rank dies with traffic in flight and the others go on without
// it.
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#ifdef MPIX_ERR_PROC_FAILED
enum { LARGE = 1 << 22 };  // No link sends so much before its receive.
static char data[LARGE];

static int is(int result, int wanted) {
  int kind = MPI_SUCCESS;
  MPI_Error_class(result, &kind);
  return kind == wanted;
}
static int names_a_failure(int result) { return is(result, MPIX_ERR_PROC_FAILED); }

// Rank 1 posts its receive after rank 0 has given the send up, and before it hears why.
static int revocation_ends_open_requests(int rank) {
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Request request;
  data[LARGE - 1] = (char)(rank == 0);
  rank == 0 ? MPI_Isend(data, LARGE, MPI_CHAR, 1, 0, comm, &request)
            : MPI_Irecv(NULL, 0, MPI_CHAR, 0, 1, comm, &request);
  MPI_Barrier(MPI_COMM_WORLD);
  int right = 1;
  if (rank < 2) usleep(rank == 0 ? 50000 : 200000);
  if (rank == 0) MPIX_Comm_revoke(comm);
  if (rank == 1) {
    const int result = MPI_Recv(data, LARGE, MPI_CHAR, 0, 0, comm, MPI_STATUS_IGNORE);
    right = result == MPI_SUCCESS ? data[LARGE - 1] : is(result, MPIX_ERR_REVOKED);
  }
  const int result = MPI_Wait(&request, MPI_STATUS_IGNORE);
  return right && (is(result, MPIX_ERR_REVOKED) || (rank == 0 && result == MPI_SUCCESS));
}

// Open MPI's own partitions would wait for ever.
static int revocation_ends_open_partitions(int rank) {
  const char* pml = getenv("OMPI_MCA_pml");
  if (pml == NULL || strcmp(pml, "sennit") != 0) return 1;
  MPI_Comm comm;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  if (rank == 0) MPI_Psend_init(data, 2, LARGE / 2, MPI_CHAR, 1, 0, comm, MPI_INFO_NULL, &request);
  if (rank == 1) MPI_Precv_init(data, 2, LARGE / 2, MPI_CHAR, 0, 0, comm, MPI_INFO_NULL, &request);
  if (rank < 2) MPI_Start(&request);
  if (rank == 0) MPI_Pready(0, request);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 2) MPIX_Comm_revoke(comm);
  // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it knows no partitioned requests.
  return rank >= 2 || is(MPI_Wait(&request, MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int doomed = ranks - 1;
  int right = revocation_ends_open_requests(rank);
  right &= revocation_ends_open_partitions(rank);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == doomed) {
    MPI_Request request;
    MPI_Isend(data, LARGE, MPI_CHAR, 0, 0, MPI_COMM_WORLD, &request);
    MPI_Ssend(NULL, 0, MPI_CHAR, 0, 1, MPI_COMM_WORLD);
    raise(SIGKILL);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
  }
  if (rank == 0) MPI_Recv(NULL, 0, MPI_CHAR, doomed, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  int result = MPI_SUCCESS;
  for (int i = 0; i < 100000 && result == MPI_SUCCESS; i++)
    result = MPI_Send(data, 8, MPI_CHAR, doomed, 2, MPI_COMM_WORLD);
  right &= names_a_failure(MPI_Ssend(data, LARGE, MPI_CHAR, doomed, 2, MPI_COMM_WORLD));
  if (rank == 0)
    right &= names_a_failure(MPI_Recv(data, LARGE, MPI_CHAR, doomed, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
  right &= result == MPI_SUCCESS || names_a_failure(result);
  MPI_Comm rest;
  MPIX_Comm_shrink(MPI_COMM_WORLD, &rest);
  MPI_Allreduce(MPI_IN_PLACE, &right, 1, MPI_INT, MPI_SUM, rest);
  if (rank == 0) printf("%d survivors are right\n", right);
  // After a death, MPI_Finalize of Open MPI 5.0.7 can wait for ever on its launcher.
  fflush(stdout);
  MPI_Barrier(rest);
  _exit(0);
}
#else
int main(void) { return puts("this MPI has no fault tolerance") < 0; }
#endif
