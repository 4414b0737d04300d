// MPI measurements on demand, the same binary under every stack; bench/driver/turns.py drives it.
// Each rank sleeps on the FIFO DIR/RANK until it reads "PATTERN SIZE STEPS", then runs that batch. Rank 0
// answers on DIR/out: the seconds, the messages, and the cache-line latency before and after.
#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WINDOW = 64, DEEP = 8192, MAX_BYTES = 64 << 20, LINE_TRIPS = 1000 };
static int rank, ranks;
static char *out, *in;
static MPI_Request requests[DEEP];
static _Atomic long* lines;

static void require(int ok, const char* failure) {
  if (ok) return;
  fprintf(stderr, "mpibench: %s\n", failure);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void stamp(char* bytes, int size, int value) { bytes[0] = bytes[size - 1] = (char)value; }

static void check(const char* bytes, int size, int value) {
  require(bytes[0] == (char)value && bytes[size - 1] == (char)value, "wrong data");
}

// Each step moves some messages and returns how many.

static int latency(int size, int round) {
  stamp(out, size, round);
  if (rank == 0) MPI_Send(out, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD);
  MPI_Recv(in, size, MPI_BYTE, !rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(out, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
  check(in, size, round);
  return 2;
}

// As an application does it: both ranks write every word, swap buffers, and read every word.
static int exchange(int size, int round) {
  uint64_t *mine = (uint64_t*)out, *theirs = (uint64_t*)in, wrong = 0;
  for (int i = 0; i < size / 8; i++) mine[i] = (uint64_t)round + i;
  MPI_Sendrecv(out, size, MPI_BYTE, !rank, 4, in, size, MPI_BYTE, !rank, 4, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
  for (int i = 0; i < size / 8; i++) wrong |= theirs[i] ^ ((uint64_t)round + i);
  require(!wrong, "wrong data");
  return 1;
}

// Every other rank sends the last a window of messages, each from and to its own buffer, and is acknowledged.
static int stream(int size, int round) {
  const int last = ranks - 1;
  const int depth = MAX_BYTES / size / last < WINDOW ? MAX_BYTES / size / last : WINDOW;
  const int count = rank == last ? depth * last : depth;
  for (int i = 0; i < count; i++) {
    const size_t at = (size_t)i * size;
    if (rank == last) {
      MPI_Irecv(in + at, size, MPI_BYTE, i / depth, 2, MPI_COMM_WORLD, requests + i);
    } else {
      stamp(out + at, size, round + rank * depth + i);
      MPI_Isend(out + at, size, MPI_BYTE, last, 2, MPI_COMM_WORLD, requests + i);
    }
  }
  MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
  if (rank == last) {
    for (int i = 0; i < count; i++) check(in + (size_t)i * size, size, round + i);
    for (int sender = 0; sender < last; sender++) MPI_Send(NULL, 0, MPI_BYTE, sender, 3, MPI_COMM_WORLD);
  } else {
    MPI_Recv(NULL, 0, MPI_BYTE, last, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  return depth * last;
}

// The plainest program: a loop of blocking sends against one of blocking receives.
static int blocking(int size, int round) {
  for (int i = 0; i < WINDOW; i++) {
    if (rank == 0) {
      stamp(out, size, round + i);
      MPI_Send(out, size, MPI_BYTE, 1, 5, MPI_COMM_WORLD);
    } else {
      MPI_Recv(in, size, MPI_BYTE, 0, 5, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      check(in, size, round + i);
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return WINDOW;
}

// 8,192 posted receives with distinct tags, matched in reverse order.
static int deep(int size, int round) {
  for (int i = 0; rank == 1 && i < DEEP; i++) {
    MPI_Irecv(in + i * size, size, MPI_BYTE, 0, 10 + i, MPI_COMM_WORLD, requests + i);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  for (int i = DEEP - 1; rank == 0 && i >= 0; i--) {
    stamp(out + i * size, size, round + i);
    MPI_Isend(out + i * size, size, MPI_BYTE, 1, 10 + i, MPI_COMM_WORLD, requests + i);
  }
  MPI_Waitall(DEEP, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; rank == 1 && i < DEEP; i++) check(in + i * size, size, round + i);
  MPI_Barrier(MPI_COMM_WORLD);
  return DEEP;
}

static int alltoall(int size, int round) {
  for (int to = 0; to < ranks; to++) stamp(out + to * size, size, round + rank * ranks + to);
  MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
  for (int from = 0; from < ranks; from++) check(in + from * size, size, round + from * ranks + rank);
  return 1;
}

static int allreduce(int size, int round) {
  long *mine = (long*)out, *sums = (long*)in;
  const int last = size / (int)sizeof(long) - 1;
  mine[0] = mine[last] = round + rank;
  MPI_Allreduce(mine, sums, last + 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  require(sums[0] == (long)ranks * round + ranks * (ranks - 1) / 2 && sums[last] == sums[0], "wrong data");
  return 1;
}

static int barrier(int size, int round) {
  (void)size, (void)round;
  return MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS;
}

static int bcast(int size, int round) {
  if (rank == round % ranks) stamp(in, size, round);
  MPI_Bcast(in, size, MPI_BYTE, round % ranks, MPI_COMM_WORLD);
  check(in, size, round);
  return 1;
}

// Each rank passes pieces of `piece` bytes, `stride` apart, to the next.
static int halo(MPI_Datatype* type, int size, int piece, int stride, int round) {
  if (*type == MPI_DATATYPE_NULL) {
    MPI_Type_vector(size / piece, piece / 8, stride / 8, MPI_DOUBLE, type);
    MPI_Type_commit(type);
  }
  const int span = (size / piece - 1) * stride + piece;
  stamp(out, span, round);
  MPI_Sendrecv(out, 1, *type, (rank + 1) % ranks, 6, in, 1, *type, (rank + ranks - 1) % ranks, 6,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  check(in, span, round);
  return 1;
}

static int column(int size, int round) {
  static MPI_Datatype type = MPI_DATATYPE_NULL;
  return halo(&type, size, 8, 1024, round);
}

static int rows(int size, int round) {
  static MPI_Datatype type = MPI_DATATYPE_NULL;
  return halo(&type, size, 4096, 8192, round);
}

static int mprobe(int size, int round) {
  MPI_Message message;
  stamp(out, size, round);
  if (rank == 0) MPI_Send(out, size, MPI_BYTE, 1, 7, MPI_COMM_WORLD);
  MPI_Mprobe(MPI_ANY_SOURCE, 7, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
  MPI_Mrecv(in, size, MPI_BYTE, &message, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(out, size, MPI_BYTE, 0, 7, MPI_COMM_WORLD);
  check(in, size, round);
  return 2;
}

static int ssend(int size, int round) {
  stamp(out, size, round);
  if (rank == 0) return MPI_Ssend(out, size, MPI_BYTE, 1, 8, MPI_COMM_WORLD) == MPI_SUCCESS;
  MPI_Recv(in, size, MPI_BYTE, 0, 8, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  check(in, size, round);
  return 1;
}

// It is made when it is first used, since a window may change how a stack makes progress.
static MPI_Win window = MPI_WIN_NULL;
static int next_in_window(void) {
  enum { BYTES = 2 << 20 };
  if (window == MPI_WIN_NULL) {
    MPI_Win_create(calloc(BYTES, 1), BYTES, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
  }
  return (rank + 1) % ranks;
}

static int put_get(int size, int round) {
  const int next = next_in_window();
  stamp(out, size, round);
  MPI_Put(out, size, MPI_BYTE, next, 8, size, MPI_BYTE, window);
  MPI_Win_flush(next, window);
  MPI_Get(in, size, MPI_BYTE, next, 8, size, MPI_BYTE, window);
  MPI_Win_flush(next, window);
  check(in, size, round);
  return 1;
}

static int fetch_add(int size, int round) {
  static long count;
  const int next = next_in_window();
  const long one = 1;
  long before = -1;
  (void)size, (void)round;
  MPI_Fetch_and_op(&one, &before, MPI_LONG, next, 0, MPI_SUM, window);
  MPI_Win_flush(next, window);
  require(before == count++, "wrong data");
  return 1;
}

// Rank 0 reads for as long as rank 1 computes, which is 1 ms.
static int busy_get(int size, int round) {
  const int next = next_in_window();
  int gets = 0;
  (void)round;
  MPI_Barrier(MPI_COMM_WORLD);
  for (const double end = MPI_Wtime() + 1e-3; MPI_Wtime() < end; gets++) {
    if (rank != 0) continue;
    MPI_Get(in, size, MPI_BYTE, next, 8, size, MPI_BYTE, window);
    MPI_Win_flush(next, window);
  }
  return rank == 0 ? gets : 1;
}

static const struct pattern {
  const char* name;
  int (*step)(int, int);
} patterns[] = {{"latency", latency},
                {"exchange", exchange},
                {"stream", stream},
                {"deep", deep},
                {"alltoall", alltoall},
                {"allreduce", allreduce},
                {"blocking", blocking},
                {"barrier", barrier},
                {"bcast", bcast},
                {"column", column},
                {"rows", rows},
                {"mprobe", mprobe},
                {"ssend", ssend},
                {"put_get", put_get},
                {"fetch_add", fetch_add},
                {"busy_get", busy_get},
                {NULL, NULL}};

// One-way microseconds for a cache line between two ranks' cores, just now. More ranks have no one placement.
static double line_latency(void) {
  static long turn;
  MPI_Barrier(MPI_COMM_WORLD);
  if (ranks != 2) return 0;
  double start = 0;
  for (int i = -1; i < LINE_TRIPS; i++) {
    if (i == 0) start = MPI_Wtime();
    turn++;
    if (rank == 0) lines[0] = turn;
    while (lines[16 * !rank] != turn) {
    }
    if (rank == 1) lines[16] = turn;
  }
  return (MPI_Wtime() - start) / LINE_TRIPS / 2 * 1e6;
}

static void run_batch(const struct pattern* pattern, int size, int steps, FILE* answers) {
  static int round;
  const double before = line_latency();
  const double start = MPI_Wtime();
  long messages = 0;
  for (int i = 0; i < steps; i++) messages += pattern->step(size, ++round);
  const double seconds = MPI_Wtime() - start;
  const double after = line_latency();
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank != 0) return;
  fprintf(answers, "%.9f %ld %f %f\n", seconds, messages, before, after);
  fflush(answers);
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(count == 2 && chdir(arguments[1]) == 0, "run it through bench/run");
  out = memset(aligned_alloc(4096, MAX_BYTES), 1, MAX_BYTES);
  in = memset(aligned_alloc(4096, MAX_BYTES), 2, MAX_BYTES);
  lines = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open("lines", O_RDWR), 0);
  char name[32];
  snprintf(name, sizeof name, "%d", rank);
  FILE *orders = fopen(name, "r"), *answers = fopen("out", "w");
  int size, steps;
  while (fscanf(orders, "%31s %d %d", name, &size, &steps) == 3) {
    for (const struct pattern* pattern = patterns; pattern->name; pattern++) {
      if (strcmp(name, pattern->name) == 0) run_batch(pattern, size, steps, answers);
    }
  }
  if (window != MPI_WIN_NULL) {
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
  }
  return MPI_Finalize();
}
