// What many ranks on one host cost. It prints the milliseconds of MPI_Init, of the first all-to-all of 16 KiB
// and of a later one, and a rank's share of the job's memory in MiB.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BLOCK = 16 << 10, LATER = 199 };

static double own_mebibytes(void) {
  FILE* file = fopen("/proc/self/smaps_rollup", "r");
  char line[256];
  double kibibytes = 0;
  while (file != NULL && fgets(line, sizeof line, file) != NULL) {
    if (strncmp(line, "Pss:", 4) == 0) kibibytes = strtod(line + 4, NULL);
  }
  if (file != NULL) fclose(file);
  return kibibytes / 1024;
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static double milliseconds_of(int rounds, const char* out, char* in) {
  const double start = milliseconds();
  for (int i = 0; i < rounds; i++) MPI_Alltoall(out, BLOCK, MPI_BYTE, in, BLOCK, MPI_BYTE, MPI_COMM_WORLD);
  return (milliseconds() - start) / rounds;
}

int main(int count, char** arguments) {
  int rank = 0;
  int ranks = 0;
  const double start = milliseconds();
  MPI_Init(&count, &arguments);
  const double init = milliseconds() - start;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const size_t size = (size_t)ranks * BLOCK;
  char* out = calloc(2, size);
  if (out == NULL) return 1;
  char* in = out + size;
  memset(out, rank, size);
  const double first = milliseconds_of(1, out, in);
  const double later = milliseconds_of(LATER, out, in);
  for (size_t i = 0; i < size; i++) {
    if (in[i] != (char)(i / BLOCK)) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  double memory = own_mebibytes();
  MPI_Allreduce(MPI_IN_PLACE, &memory, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) printf("%f %f %f %f\n", init, first, later, memory / ranks);
  free(out);
  return MPI_Finalize();
}
