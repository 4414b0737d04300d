// What the programs that check MPI's rules share. Ranks work in pairs, so their number is even.
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
static int rank, ranks, partner, sends, wrong;

static inline void begin_checks(void) {
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  sends = rank < ranks / 2;
  partner = (rank + ranks / 2) % ranks;
}

static inline void note(int right, const char* check) {
  if (!right) fprintf(stderr, "rank %d is wrong: %s\n", rank, check);
  wrong |= !right;
  MPI_Barrier(WORLD);
}
#define CHECK(call) note(call, #call)

static inline int end_checks(void) {
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_LOR, WORLD);
  if (rank == 0 && !wrong) puts("the results are right");
  MPI_Finalize();
  return wrong;
}

static inline int class_of(int result) {
  int kind = MPI_SUCCESS;
  MPI_Error_class(result, &kind);
  return kind;
}

// `count` integers in runs of `run`, each followed by a gap as long. A run of 0 stands for no gaps.
static inline MPI_Datatype runs_of(int count, int run) {
  MPI_Datatype type;
  run == 0 ? MPI_Type_contiguous(count, MPI_INT, &type)
           : MPI_Type_vector(count / run, run, 2 * run, MPI_INT, &type);
  MPI_Type_commit(&type);
  return type;
}
static inline int place_of(int index, int run) {
  return run == 0 ? index : index / run * 2 * run + index % run;
}

static inline void fill_runs(int* memory, int count, int run, int first) {
  memset(memory, 0, 2 * sizeof(int) * count);
  for (int i = 0; i < count; i++) memory[place_of(i, run)] = first + i;
}

// It clears them, to see that the gaps are empty too.
static inline int holds_runs(int* memory, int count, int run, int first) {
  int right = 1;
  for (int i = 0; i < count; i++) {
    right &= memory[place_of(i, run)] == first + i;
    memory[place_of(i, run)] = 0;
  }
  for (int i = 0; i < 2 * count; i++) right &= memory[i] == 0;
  return right;
}
