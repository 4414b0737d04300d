// An ordinary MPI program: it knows nothing of Sennit. It checks messages, a collective and one-sided
// operations among all ranks, and times a ping-pong between the first and the last.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGE = 4 << 20 };
static int rank, ranks;

static void require(int ok, const char* what) {
  if (ok) return;
  fprintf(stderr, "rank %d: %s gave wrong data\n", rank, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// Every rank swaps a block with every other.
static void swap_blocks(char* out, char* in) {
  for (int distance = 0; distance < ranks; distance++) {
    const int to = (rank + distance) % ranks;
    const int from = (rank + ranks - distance) % ranks;
    for (int i = 0; i < LARGE; i++) out[i] = (char)(i % 251 + rank);
    MPI_Sendrecv(out, LARGE, MPI_BYTE, to, 0, in, LARGE, MPI_BYTE, from, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < LARGE; i++) require(in[i] == (char)(i % 251 + from), "MPI_Sendrecv");
  }
  int sum = 0;
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  require(sum == ranks * (ranks - 1) / 2, "MPI_Allreduce");
}

// Every rank puts a block into the next one's window, and adds to a counter in the first one's.
static void use_window(char* out, char* in) {
  const long one = 1;
  long counter = 0;
  MPI_Win window;
  MPI_Win_create(in, LARGE + sizeof counter, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  memset(out, rank + 1, LARGE);
  memset(in, 0, LARGE + sizeof counter);
  MPI_Win_fence(0, window);
  MPI_Put(out, LARGE, MPI_BYTE, (rank + 1) % ranks, 0, LARGE, MPI_BYTE, window);
  MPI_Accumulate(&one, 1, MPI_LONG, 0, LARGE, 1, MPI_LONG, MPI_SUM, window);
  MPI_Win_fence(0, window);
  for (int i = 0; i < LARGE; i++) require(in[i] == (char)((rank + ranks - 1) % ranks + 1), "MPI_Put");
  memcpy(&counter, in + LARGE, sizeof counter);
  require(counter == (rank == 0 ? ranks : 0), "MPI_Accumulate");
  MPI_Win_free(&window);
}

// Seconds for one way.
static double ping_pong(char* out, char* in, int size, int trips) {
  const int last = ranks - 1;
  double start = 0;
  for (int trip = -trips / 10; trip < trips && (rank == 0 || rank == last); trip++) {
    if (trip == 0) start = MPI_Wtime();
    if (rank == 0) MPI_Send(out, size, MPI_BYTE, last, 1, MPI_COMM_WORLD);
    MPI_Recv(in, size, MPI_BYTE, last - rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == last) MPI_Send(out, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
  }
  return (MPI_Wtime() - start) / trips / 2;
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int trips = count > 1 ? atoi(arguments[1]) : 10000;
  if (ranks < 2 || trips < 1) {
    fprintf(stderr, "usage: mpirun -n 2 (or more) mpi_tour [TRIPS]\n");
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  static char out[LARGE];
  static _Alignas(long) char in[LARGE + sizeof(long)];

  swap_blocks(out, in);
  use_window(out, in);
  const double small = ping_pong(out, in, 8, trips);
  const double large = ping_pong(out, in, LARGE, trips / 100 + 1);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    printf("%d ranks: messages, allreduce, put and accumulate are right\n", ranks);
    printf("8 B one way: %.2f us    4 MiB one way: %.2f GB/s\n", small * 1e6, LARGE / large / 1e9);
    fflush(stdout);
  }
  return MPI_Finalize();
}
