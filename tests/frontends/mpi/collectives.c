// The collectives of communicators that are in steady use, and so have a board.
// With an argument, the last rank cuts its links and the others wait for it.
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "checks.h"

// Among more ranks, Open MPI 5.0's own all-to-all misplaces small strided data.
enum { LARGE = 300007, MOST_RANKS = 7 };
static int out[2 * MOST_RANKS * LARGE], in[2 * MOST_RANKS * LARGE];

static MPI_Comm steady(MPI_Comm comm) {
  for (int i = 0; i < 100; i++) MPI_Barrier(comm);
  return comm;
}

static MPI_Comm duplicate(void) {
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  return comm;
}

static int nobody_leaves_a_barrier_early(void) {
  MPI_Comm host;
  int place = 0;
  int neighbours = 0;
  MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &place);
  MPI_Comm_size(host, &neighbours);
  MPI_Win window;
  volatile int* rounds = NULL;
  MPI_Win_allocate_shared(sizeof(int), 1, MPI_INFO_NULL, host, (void*)&rounds, &window);
  int right = 1;
  for (int round = 1; round < 300; round++) {
    if (round % 8 == rank) usleep(100);
    *rounds = round;
    MPI_Barrier(WORLD);
    for (int of = 0; of < neighbours; of++) right &= rounds[of - place] >= round;
  }
  MPI_Win_free(&window);
  MPI_Comm_free(&host);
  return right;
}

static int integers_are_reduced(int count, MPI_Op operation, int in_place) {
  for (int i = 0; i <= count; i++) in[i] = out[i] = i + rank;
  MPI_Allreduce(in_place ? MPI_IN_PLACE : out, in, count, MPI_INT, operation, WORLD);
  int right = in[count] == count + rank;
  for (int i = 0; i < count; i++) {
    right &= in[i] == (operation == MPI_SUM ? ranks * i + ranks * (ranks - 1) / 2 : i + ranks - 1);
    right &= out[i] == i + rank;
  }
  return right;
}

// A new communicator's first call is Open MPI's own, if it has under a megabyte.
static int has_the_bits_of_a_new_communicator(int count, MPI_Datatype type, MPI_Op operation) {
  static double doubles[LARGE], ours[LARGE], theirs[LARGE];
  static float floats[LARGE];
  for (int i = 0; i < count; i++) {
    doubles[i] = (rank % 2 == 0 ? 1e3 : -0.7) / (i + 3 + rank * rank);
    floats[i] = (float)doubles[i];
  }
  const void* values = type == MPI_FLOAT ? (void*)floats : doubles;
  MPI_Comm fresh = duplicate();
  MPI_Allreduce(values, theirs, count, type, operation, fresh);
  MPI_Comm_free(&fresh);
  MPI_Allreduce(values, ours, count, type, operation, WORLD);
  return memcmp((char*)ours, (char*)theirs, count * (type == MPI_FLOAT ? sizeof(float) : sizeof(double))) ==
         0;
}

// NOLINTNEXTLINE(readability-non-const-parameter): MPI gives the signature.
static void keep_the_first(void* first, void* second, int* count, MPI_Datatype* type) {
  (void)type;
  memcpy(second, first, *count * sizeof(int));
}

static int other_operations_work(void) {
  MPI_Op first;
  MPI_Op_create(keep_the_first, 0, &first);
  int value = 7 + rank;
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, first, WORLD);
  MPI_Op_free(&first);
  struct {
    double value;
    int rank;
  } pairs[2] = {{rank, rank}, {-rank, rank}};
  MPI_Allreduce(MPI_IN_PLACE, pairs, 2, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
  return value == 7 && pairs[0].rank == ranks - 1 && pairs[1].rank == 0;
}

// With `run`, the last rank alone has gaps in its data.
static int all_get_their_parts(int count, int run, int in_place) {
  run = rank == ranks - 1 ? run : 0;
  const size_t step = run == 0 ? count : 2 * count;
  MPI_Datatype runs = runs_of(count, run), type;
  MPI_Type_create_resized(runs, 0, (MPI_Aint)(step * sizeof(int)), &type);
  MPI_Type_commit(&type);
  memset(in, 0, (step * ranks + 1) * sizeof(int));
  for (int to = 0; to < ranks; to++) {
    for (int i = 0; i < count; i++) (in_place ? in : out)[to * step + place_of(i, run)] = i + 10 * to + rank;
  }
  MPI_Alltoall(in_place ? MPI_IN_PLACE : out, 1, type, in, 1, type, WORLD);
  MPI_Type_free(&type), MPI_Type_free(&runs);
  int right = in[step * ranks] == 0;
  for (int from = 0; from < ranks; from++) {
    for (int i = 0; i < count; i++) right &= in[from * step + place_of(i, run)] == i + 10 * rank + from;
  }
  return right;
}

static int parts_may_lie_at_absolute_addresses(void) {
  MPI_Datatype types[2];
  for (int i = 0; i < 2; i++) {
    MPI_Aint address = 0;
    MPI_Get_address(i == 0 ? out : in, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, MPI_INT, &types[i]);
    MPI_Type_commit(&types[i]);
  }
  for (int of = 0; of < ranks; of++) out[of] = 10 * of + rank, in[of] = -1;
  MPI_Alltoall(MPI_BOTTOM, 1, types[0], MPI_BOTTOM, 1, types[1], WORLD);
  MPI_Type_free(&types[0]), MPI_Type_free(&types[1]);
  int right = 1;
  for (int of = 0; of < ranks; of++) right &= in[of] == 10 * rank + of;
  return right;
}

static int an_empty_broadcast_counts_alike_in_all_ranks(void) {
  MPI_Datatype empty = runs_of(0, 0);
  MPI_Comm comm = duplicate();
  MPI_Bcast(in, rank == 0, empty, 0, comm);
  int sum = 1;
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, steady(comm));
  MPI_Comm_free(&comm), MPI_Type_free(&empty);
  return sum == ranks;
}

static int all_get_a_broadcast(int count, int run) {
  run = rank == ranks - 1 ? run : 0;
  MPI_Datatype type = runs_of(count, run);
  int right = 1;
  for (int root = 0; root < ranks; root++) {
    fill_runs(in, count, run, rank == root ? root : -1);
    MPI_Bcast(in, 1, type, root, WORLD);
    right &= holds_runs(in, count, run, root);
  }
  MPI_Type_free(&type);
  return right;
}

// Rank 0 comes last to every collective, and its packing is all that holds the message up.
static int a_message_advances_during_collectives(void) {
  MPI_Datatype type = runs_of(LARGE, 1);
  MPI_Request request = MPI_REQUEST_NULL;
  fill_runs(out, LARGE, 1, 5);
  fill_runs(in, LARGE, 1, 0);
  if (rank == 0) MPI_Isend(out, 1, type, 1, 0, WORLD, &request);
  if (rank == 1) MPI_Irecv(in, 1, type, 0, 0, WORLD, &request);
  int done = 0;
  for (int round = 0; round < 10000 && !done; round++) {
    if (rank == 0) usleep(100);
    done = 1;
    if (rank == 1) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, &done, 1, MPI_INT, MPI_LAND, WORLD);
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Type_free(&type);
  return done && (rank != 1 || holds_runs(in, LARGE, 1, 5));
}

// MPI does not promise it, but programs count on it.
static int a_barrier_overtakes_no_small_message(void) {
  enum { COUNT = 20000 };
  static MPI_Request requests[COUNT];
  if (rank == 1) usleep(50000);
  for (int i = 0; i < COUNT && rank == 0; i++) MPI_Isend(out, 100, MPI_INT, 1, i, WORLD, &requests[i]);
  MPI_Barrier(WORLD);
  int found = 1;
  if (rank == 1 && ranks == 2) MPI_Iprobe(0, COUNT - 1, WORLD, &found, MPI_STATUS_IGNORE);
  for (int i = 0; i < COUNT && rank == 1; i++)
    MPI_Irecv(in + 100L * i, 100, MPI_INT, 0, i, WORLD, &requests[i]);
  if (rank < 2) MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
  return found;
}

static int a_message_from_before_a_barrier_is_not_cancelled(void) {
  int right = 1;
  for (int round = 0; round < 2000 && ranks == 2; round++) {
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(in, 1, MPI_INT, partner, 0, WORLD, &request);
    MPI_Send(out, 1, MPI_INT, partner, 0, WORLD);
    MPI_Barrier(WORLD);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    int cancelled = 0;
    MPI_Test_cancelled(&status, &cancelled);
    right &= !cancelled;
  }
  return right;
}

static int boards(void) {
  FILE* maps = fopen("/proc/self/maps", "r");
  int count = 0;
  for (char line[512]; fgets(line, sizeof line, maps) != NULL;) count += strstr(line, "sennit-board") != NULL;
  fclose(maps);
  return count;
}

// A rank frees each as soon as its own last call has ended.
static int many_communicators_work_and_leave_nothing(void) {
  enum { COUNT = 70 };
  const int before = boards();
  MPI_Comm comms[COUNT];
  for (int i = 0; i < COUNT; i++) {
    MPI_Comm_split(WORLD, 0, (rank + i) % ranks, &comms[i]);
    steady(comms[i]);
  }
  int right = boards() == (before == 0 ? 0 : 64);
  for (int i = 0; i < COUNT; i++) {
    in[20000] = i;
    MPI_Allreduce(MPI_IN_PLACE, in, 20001, MPI_INT, MPI_BXOR, comms[i]);
    MPI_Comm_free(&comms[i]);
    right &= in[20000] == ranks % 2 * i;
  }
  return right && boards() == before;
}

static void* sum_many_times(void* comm) {
  int right = 1;
  for (int round = 0; round < 200; round++) {
    int sum = 0;
    MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm*)comm);
    right &= sum == round * ranks;
  }
  return right ? comm : NULL;
}

static int threads_reduce_at_once(void) {
  MPI_Comm comms[2] = {duplicate(), duplicate()};
  pthread_t thread;
  pthread_create(&thread, NULL, sum_many_times, &comms[0]);
  void* results[2] = {NULL, sum_many_times(&comms[1])};
  pthread_join(thread, &results[0]);
  MPI_Comm_free(&comms[0]), MPI_Comm_free(&comms[1]);
  return results[0] != NULL && results[1] != NULL;
}

// The launcher is reached by TCP, so it sees nothing wrong.
static void cut_links(void) {
  for (int descriptor = 3; descriptor < 256; descriptor++) {
    struct sockaddr address = {0};
    socklen_t size = sizeof address;
    if (getpeername(descriptor, &address, &size) == 0 && address.sa_family == AF_UNIX)
      shutdown(descriptor, SHUT_RDWR);
  }
  sleep(60);
  exit(0);
}

int main(int count, char** arguments) {
  int level = 0;
  MPI_Init_thread(&count, &arguments, getenv("THREADS") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  begin_checks();
  steady(WORLD);
  if (count > 1 && rank == ranks - 1) cut_links();
  CHECK(ranks <= MOST_RANKS);
  if (rank == 0) printf("boards: %d\n", boards());
  CHECK(nobody_leaves_a_barrier_early());
  const int counts[] = {0, 1, 6, 12, 13, 255, 1024, 1025, 32768, 65537, LARGE};
  for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
    for (int in_place = 0; in_place < 2; in_place++) {
      CHECK(integers_are_reduced(counts[i], MPI_SUM, in_place));
      CHECK(integers_are_reduced(counts[i], MPI_MAX, in_place));
      CHECK(all_get_their_parts(counts[i], 0, in_place));
    }
    CHECK(all_get_their_parts(counts[i], 1, 0));
    CHECK(all_get_a_broadcast(counts[i], 0));
    CHECK(all_get_a_broadcast(counts[i], 1));
    for (int kind = 0; kind < 4 && counts[i] < LARGE; kind++) {
      CHECK(has_the_bits_of_a_new_communicator(counts[i], kind % 2 == 0 ? MPI_DOUBLE : MPI_FLOAT,
                                               kind < 2 ? MPI_SUM : MPI_PROD));
    }
  }
  CHECK(other_operations_work());
  CHECK(parts_may_lie_at_absolute_addresses());
  if (boards() > 0) CHECK(an_empty_broadcast_counts_alike_in_all_ranks());
  CHECK(a_message_advances_during_collectives());
  CHECK(a_barrier_overtakes_no_small_message());
  CHECK(a_message_from_before_a_barrier_is_not_cancelled());
  CHECK(many_communicators_work_and_leave_nothing());
  if (level == MPI_THREAD_MULTIPLE) CHECK(threads_reduce_at_once());
  return end_checks();
}
