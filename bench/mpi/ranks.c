// What many ranks on one host cost. After all-to-alls of 16 KiB, it prints the milliseconds of the first,
// those of a later one, and a rank's share of the job's memory in MiB.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static double milliseconds_of(int rounds, const char* out, char* in) {
  const double start = MPI_Wtime();
  for (int i = 0; i < rounds; i++) MPI_Alltoall(out, BLOCK, MPI_BYTE, in, BLOCK, MPI_BYTE, MPI_COMM_WORLD);
  return (MPI_Wtime() - start) * 1000 / rounds;
}

int main(int count, char** arguments) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&count, &arguments);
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
  if (rank == 0) printf("%f %f %f\n", first, later, memory / ranks);
  free(out);
  return MPI_Finalize();
}
