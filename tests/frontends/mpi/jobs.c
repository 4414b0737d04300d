// Communicators that do not come from the world: a spawned job's, and a session's.
#include "checks.h"

// Each rank sends its number to all on the other side, and takes theirs from any source.
static int meet(MPI_Comm comm, int others) {
  int me = 0;
  int right = 1;
  MPI_Comm_rank(comm, &me);
  for (int other = 0; other < others; other++) MPI_Send(&me, 1, MPI_INT, other, 0, comm);
  for (int other = 0; other < others; other++) {
    int sender = -1;
    MPI_Status status;
    MPI_Recv(&sender, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &status);
    right &= sender == status.MPI_SOURCE;
  }
  return right;
}

static int parents_and_children_meet(MPI_Comm between, int high) {
  int others = 0;
  MPI_Comm_remote_size(between, &others);
  int right = meet(between, others);
  MPI_Comm merged;
  MPI_Intercomm_merge(between, high, &merged);
  right &= meet(merged, others + ranks);
  MPI_Allreduce(MPI_IN_PLACE, &right, 1, MPI_INT, MPI_LAND, merged);
  MPI_Comm_free(&merged);
  MPI_Comm_disconnect(&between);
  return right;
}

#ifdef MPI_SESSION_NULL
static int a_session_has_communicators_of_its_own(void) {
  MPI_Session session;
  MPI_Group group;
  MPI_Comm comms[2];
  MPI_Comm padding = MPI_COMM_NULL;
  // The ranks now number their communicators differently.
  if (rank == 0) MPI_Comm_dup(MPI_COMM_SELF, &padding);
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
  MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "first", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comms[0]);
  MPI_Comm_create_from_group(group, "second", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comms[1]);
  int value = -1;
  MPI_Send(&value, 1, MPI_INT, partner, 0, comms[1]);
  const int right = meet(comms[0], ranks);
  MPI_Recv(&value, 1, MPI_INT, partner, 0, comms[1], MPI_STATUS_IGNORE);
  for (int i = 0; i < 2; i++) MPI_Comm_free(&comms[i]);
  if (rank == 0) MPI_Comm_free(&padding);
  MPI_Group_free(&group);
  MPI_Session_finalize(&session);
  return right && value == -1;
}
#endif

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  begin_checks();
  MPI_Comm between;
  MPI_Comm_get_parent(&between);
  if (between != MPI_COMM_NULL) {
    parents_and_children_meet(between, 1);
    return MPI_Finalize();
  }
#ifdef MPI_SESSION_NULL
  CHECK(a_session_has_communicators_of_its_own());
#endif
  MPI_Comm_spawn(arguments[0], MPI_ARGV_NULL, 2, MPI_INFO_NULL, 0, WORLD, &between, MPI_ERRCODES_IGNORE);
  CHECK(parents_and_children_meet(between, 0));
  return end_checks();
}
