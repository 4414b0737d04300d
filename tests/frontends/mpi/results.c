// What a program computes must not depend on the transport. Each check passes on an MPI's own transports, and
// fails under some way of choosing a libfabric provider.
#include "checks.h"
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

enum { SMALL = 2, LARGE = 100000 };
static int out[LARGE], in[2 * LARGE];

static int matched_receive_fills_a_strided_type(int count) {
  for (int i = 0; i < count; i++) out[i] = i + 1;
  if (sends) return MPI_Send(out, count, MPI_INT, partner, 0, MPI_COMM_WORLD) == MPI_SUCCESS;
  memset(in, 0, sizeof in);
  MPI_Datatype every_other;
  MPI_Type_vector(count, 1, 2, MPI_INT, &every_other);
  MPI_Type_commit(&every_other);
  MPI_Message message;
  MPI_Mprobe(partner, 0, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
  MPI_Mrecv(in, 1, every_other, &message, MPI_STATUS_IGNORE);
  MPI_Type_free(&every_other);
  int right = 1;
  for (int i = 0; i < 2 * count; i++) right &= in[i] == (i % 2 == 0 ? i / 2 + 1 : 0);
  return right;
}

static int matched_receive_ends_a_synchronous_send(int count) {
  out[count - 1] = -count;
  if (sends) return MPI_Ssend(out, count, MPI_INT, partner, 1, MPI_COMM_WORLD) == MPI_SUCCESS;
  MPI_Message message;
  MPI_Mprobe(partner, 1, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
  MPI_Mrecv(in, count, MPI_INT, &message, MPI_STATUS_IGNORE);
  return in[count - 1] == -count;
}

// The analyser's model of MPI knows no persistent or cancelled requests.
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)
static int restarted_buffered_send_takes_new_data(int count) {
  enum { ROUNDS = 3 };
  int right = 1;
  if (!sends) {
    for (int round = 1; round <= ROUNDS; round++) {
      MPI_Recv(in, count, MPI_INT, partner, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      right &= in[0] == round && in[count - 1] == round;
    }
    return right;
  }
  static char room[ROUNDS * (sizeof out + MPI_BSEND_OVERHEAD)];
  MPI_Buffer_attach(room, sizeof room);
  MPI_Request request;
  MPI_Bsend_init(out, count, MPI_INT, partner, 2, MPI_COMM_WORLD, &request);
  for (int round = 1; round <= ROUNDS; round++) {
    out[0] = out[count - 1] = round;
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  }
  MPI_Request_free(&request);
  void* detached = NULL;
  int size = 0;
  return MPI_Buffer_detach(&detached, &size) == MPI_SUCCESS;
}

// An MPI may decline to cancel a send. The message must then still come.
static int cancelled_send_is_gone_or_arrives(int count) {
  out[count - 1] = 77;
  in[count - 1] = 0;
  MPI_Request request;
  MPI_Issend(out, count, MPI_INT, rank, 3, MPI_COMM_WORLD, &request);
  MPI_Cancel(&request);
  MPI_Status status;
  int ended = 0;
  int cancelled = 0;
  MPI_Test(&request, &ended, &status);
  if (ended) MPI_Test_cancelled(&status, &cancelled);
  if (cancelled) return 1;
  MPI_Recv(in, count, MPI_INT, rank, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  return in[count - 1] == 77;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

// The standard wants the window freed first, but programs rely on the other order.
static int window_outlives_its_memory(int count) {
  const size_t size = (size_t)count * 64;
  char* memory = malloc(size);
  MPI_Win window;
  MPI_Win_create(memory, (MPI_Aint)size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  const char mark = (char)rank;
  MPI_Win_fence(0, window);
  MPI_Put(&mark, 1, MPI_CHAR, partner, (MPI_Aint)size - 1, 1, MPI_CHAR, window);
  MPI_Win_fence(0, window);
  const int right = memory[size - 1] == partner;
  free(memory);
  return MPI_Win_free(&window) == MPI_SUCCESS && right;
}

// Ranks attach pages, each below the last, while their partners count in one that was attached first.
static int dynamic_window_may_grow_under_accesses(void) {
  enum { PAGES = 30, INTS = 2048, ROUNDS = 10 };
  int* counter = &in[(size_t)PAGES * INTS];
  *counter = 0;
  MPI_Win window;
  MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_attach(window, counter, sizeof *counter);
  MPI_Aint theirs = 0;
  MPI_Get_address(counter, &theirs);
  MPI_Sendrecv_replace(&theirs, 1, MPI_AINT, partner, 4, partner, 4, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
  MPI_Win_lock_all(0, window);
  int right = 1;
  for (int count = 0; count < PAGES * ROUNDS; count++) {
    if (count % ROUNDS == 0)
      MPI_Win_attach(window, counter - (size_t)(count / ROUNDS + 1) * INTS, sizeof(int));
    const int next = count + 1;
    int found = -1;
    // Over any transport, Open MPI may miss a region at the moment that it moves.
    int result = MPI_ERR_RMA_RANGE;
    for (int tries = 0; tries < 10000000 && result == MPI_ERR_RMA_RANGE; tries++)
      result = MPI_Compare_and_swap(&next, &count, &found, MPI_INT, partner, theirs, window);
    MPI_Win_flush(partner, window);
    right &= found == count;
  }
  MPI_Win_unlock_all(window);
  return MPI_Win_free(&window) == MPI_SUCCESS && right;
}

// Programs choose a GPU by this rank.
static int local_rank_counts_the_ranks_of_a_host(void) {
  char(*hosts)[MPI_MAX_PROCESSOR_NAME] = calloc(ranks, sizeof *hosts);
  int length = 0;
  MPI_Get_processor_name(hosts[rank], &length);
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, hosts, sizeof *hosts, MPI_CHAR, MPI_COMM_WORLD);
  int before = 0;
  for (int other = 0; other < rank; other++) before += strcmp(hosts[other], hosts[rank]) == 0;
  free(hosts);
  MPI_Comm host;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
  int local = -1;
  MPI_Comm_rank(host, &local);
  MPI_Comm_free(&host);
  return local == before;
}

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 5
// Without fault tolerance Open MPI may refuse, but it must not crash or claim a revocation that it did not
// make.
static int revocation_holds_or_is_refused(void) {
  MPI_Comm doomed;
  MPI_Comm_dup(MPI_COMM_WORLD, &doomed);
  MPI_Comm_set_errhandler(doomed, MPI_ERRORS_RETURN);
  int revoked = 0;
  if (MPIX_Comm_revoke(doomed) != MPI_SUCCESS) return 1;
  MPIX_Comm_is_revoked(doomed, &revoked);
  return revoked;
}
#endif

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  begin_checks();
  const int sizes[] = {SMALL, 4096, LARGE};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    CHECK(matched_receive_fills_a_strided_type(sizes[i]));
    CHECK(matched_receive_ends_a_synchronous_send(sizes[i]));
    CHECK(restarted_buffered_send_takes_new_data(sizes[i]));
    CHECK(cancelled_send_is_gone_or_arrives(sizes[i]));
    CHECK(window_outlives_its_memory(sizes[i]));
  }
  // More ranks would only make it slow where they share cores.
  if (ranks == 2) CHECK(dynamic_window_may_grow_under_accesses());
  CHECK(local_rank_counts_the_ranks_of_a_host());
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 5
  CHECK(revocation_holds_or_is_refused());
#endif
  return end_checks();
}
