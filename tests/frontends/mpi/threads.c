// Under MPI_THREAD_MULTIPLE, several threads of each rank pass checked messages round a ring at once.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 3, ROUNDS = 60, LARGEST = 300000 };
static int rank, ranks;

static void* pass_messages(void* argument) {
  const int tag = *(int*)argument;
  const int from = (rank + ranks - 1) % ranks;
  char *out = malloc(LARGEST), *in = malloc(LARGEST);
  for (int round = 0; round < ROUNDS; round++) {
    const int size = round % 10 == 0 ? LARGEST : round * round;
    memset(out, rank + tag + round, size);
    MPI_Sendrecv(out, size, MPI_BYTE, (rank + 1) % ranks, tag, in, size, MPI_BYTE, from, tag, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    memset(out, from + tag + round, size);
    if (memcmp(in, out, size) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  free(out);
  free(in);
  return NULL;
}

int main(int count, char** arguments) {
  int provided = 0;
  MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &provided);
  if (provided != MPI_THREAD_MULTIPLE) MPI_Abort(MPI_COMM_WORLD, 2);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  pthread_t threads[THREADS];
  int tags[THREADS];
  for (int i = 0; i < THREADS; i++) {
    tags[i] = i;
    pthread_create(&threads[i], NULL, pass_messages, &tags[i]);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  if (rank == 0) puts("every thread's messages are right");
  return MPI_Finalize();
}
