// Under MPI_THREAD_MULTIPLE, several threads of each rank pass checked messages round a ring at once.
// Then they take strided messages from any source, and count them in a window.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 3, ROUNDS = 60, TAKES = 12, LARGEST = 300000 };
static int rank, ranks, taken;
static MPI_Win window;

static void take_any_message(int size, char* out, char* in) {
  MPI_Datatype type;
  MPI_Type_vector(size / 8, 4, 8, MPI_BYTE, &type);
  MPI_Type_commit(&type);
  memset(out, rank + size / 8, size);
  MPI_Request request;
  MPI_Issend(out, 1, type, (rank + 1) % ranks, THREADS, MPI_COMM_WORLD, &request);
  MPI_Type_free(&type);
  MPI_Message message;
  MPI_Status status;
  MPI_Mprobe(MPI_ANY_SOURCE, THREADS, MPI_COMM_WORLD, &message, &status);
  MPI_Get_count(&status, MPI_BYTE, &size);
  MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  memset(out, status.MPI_SOURCE + size / 4, size);
  if (memcmp(in, out, size) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
  const int one = 1;
  MPI_Accumulate(&one, 1, MPI_INT, status.MPI_SOURCE, 0, 1, MPI_INT, MPI_SUM, window);
  MPI_Win_flush(status.MPI_SOURCE, window);
}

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
  for (int round = 0; round < TAKES; round++) take_any_message(LARGEST >> (round + tag), out, in);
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
  MPI_Win_create(&taken, sizeof taken, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_lock_all(0, window);
  pthread_t threads[THREADS];
  int tags[THREADS];
  for (int i = 0; i < THREADS; i++) {
    tags[i] = i;
    pthread_create(&threads[i], NULL, pass_messages, &tags[i]);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  if (taken != THREADS * TAKES) MPI_Abort(MPI_COMM_WORLD, 1);
  if (rank == 0) puts("every thread's messages are right");
  return MPI_Finalize();
}
