// Two ranks that use only sessions, so that nothing holds one back while the other finalises.
// usage: sessions send|wait
#include <unistd.h>

#include "checks.h"

#ifdef MPI_SESSION_NULL
enum { LARGE = 1 << 18 };
static int data[2 * LARGE];
static MPI_Session session;
static MPI_Comm comm;

static void start(void) {
  MPI_Group group;
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
  MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "pair", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm);
  MPI_Group_free(&group);
  MPI_Comm_rank(comm, &rank);
  MPI_Barrier(comm);
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): its model knows no freed or cancelled requests.
static int a_freed_send_outlasts_its_session(void) {
  if (rank == 0) {
    MPI_Datatype type = runs_of(LARGE, 1);
    MPI_Request request;
    fill_runs(data, LARGE, 1, 1);
    MPI_Isend(data, 1, type, 1, 0, comm, &request);
    MPI_Type_free(&type);
    return MPI_Request_free(&request) == MPI_SUCCESS;
  }
  usleep(300000);
  return MPI_Recv(data, LARGE, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE) == MPI_SUCCESS &&
         holds_runs(data, LARGE, 0, 1);
}

static int only_a_wait_for_a_rank_that_has_left_fails(void) {
  MPI_Request requests[2];
  MPI_Status status;
  int found = 1;
  int cancelled = 0;
  for (int i = 0; i < 2; i++) MPI_Irecv(&data[i], 1, MPI_INT, 0, 0, comm, &requests[i]);
  const int waited = MPI_Probe(0, 0, comm, &status);
  const int looked = MPI_Iprobe(0, 0, comm, &found, &status);
  MPI_Cancel(&requests[0]);
  const int failed = MPI_Wait(&requests[1], &status);
  const int ended = MPI_Wait(&requests[0], &status);
  MPI_Test_cancelled(&status, &cancelled);
  return waited != MPI_SUCCESS && looked == MPI_SUCCESS && !found && failed != MPI_SUCCESS &&
         ended == MPI_SUCCESS && cancelled;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

int main(int count, char** arguments) {
  start();
  const int right = strcmp(arguments[count - 1], "send") == 0
                        ? a_freed_send_outlasts_its_session()
                        : rank == 0 || only_a_wait_for_a_rank_that_has_left_fails();
  if (rank == 1 && right) puts("the results are right");
  MPI_Comm_free(&comm);
  MPI_Session_finalize(&session);
  return !right;
}
#else
int main(void) { return puts("this MPI has no sessions") < 0; }
#endif
