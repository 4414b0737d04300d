// MPI's rules for windows.
#include "checks.h"

enum { LARGE = 1 << 15 };
static int out[2 * LARGE], in[2 * LARGE];
static _Alignas(16) int exposed[2 * LARGE];
static MPI_Win window;

static int any_layout_meets_any_other(int count) {
  const int runs[] = {0, 1, 1024};
  int right = 1;
  for (int i = 0; i < 9; i++) {
    const int here = runs[i % 3];
    const int there = runs[i / 3];
    if (here > count || there > count) continue;
    MPI_Datatype local = runs_of(count, here);
    MPI_Datatype remote = runs_of(count, there);
    fill_runs(out, count, here, i);
    MPI_Win_fence(0, window);
    MPI_Put(out, 1, local, partner, 0, 1, remote, window);
    MPI_Win_fence(0, window);
    MPI_Get(in, 1, local, partner, 0, 1, remote, window);
    MPI_Win_fence(0, window);
    right &= holds_runs(in, count, here, i);
    MPI_Accumulate(in, 1, local, partner, 0, 1, remote, MPI_PROD, window);
    MPI_Accumulate(out, 1, local, partner, 0, 1, remote, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Get_accumulate(NULL, 0, MPI_INT, in, 1, local, partner, 0, 1, remote, MPI_NO_OP, window);
    MPI_Type_free(&local);
    MPI_Type_free(&remote);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    right &= holds_runs(in, count, here, i) & holds_runs(exposed, count, there, i);
  }
  return right;
}

static int an_exclusive_lock_keeps_out_all_others(void) {
  enum { ROUNDS = 20 };
  int right = 1;
  for (int i = 0; i < ROUNDS; i++) {
    int pair[2];
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Get(pair, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
    MPI_Win_flush(0, window);
    pair[0]++;
    for (int place = 0; place < 2; place++) {
      MPI_Put(pair, 1, MPI_INT, 0, place, 1, MPI_INT, window);
      MPI_Win_flush(0, window);
    }
    MPI_Win_unlock(0, window);
    MPI_Win_lock_all(0, window);
    MPI_Request request;
    MPI_Rget(pair, 2, MPI_INT, 0, 0, 2, MPI_INT, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
    MPI_Win_unlock_all(window);
    right &= pair[0] == pair[1];
  }
  MPI_Barrier(WORLD);
  return right && (rank != 0 || exposed[0] == ROUNDS * ranks);
}

// Sennit's engine serves the first type, and the origin the second.
static int accumulates_are_atomic(void) {
  enum { ROUNDS = 20 };
  const long one = 1;
  const long double half = 0.5L;
  long tickets = 0;
  MPI_Win_lock_all(0, window);
  for (int i = 0; i < ROUNDS; i++) {
    long ticket = 0;
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
    MPI_Accumulate(&half, 1, MPI_LONG_DOUBLE, 0, 4, 1, MPI_LONG_DOUBLE, MPI_SUM, window);
    MPI_Win_flush_local(0, window);
    tickets += ticket;
  }
  const int nobody = 0;
  const int me = rank + 1;
  int owner = -1;
  MPI_Compare_and_swap(&me, &nobody, &owner, MPI_INT, 0, 2, window);
  const int bid[2] = {rank % 2 + 1, rank};
  MPI_Accumulate(bid, 1, MPI_2INT, 0, 8, 1, MPI_2INT, MPI_MAXLOC, window);
  MPI_Win_unlock_all(window);
  long totals[2] = {tickets, owner == 0};
  MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_LONG, MPI_SUM, WORLD);
  const long all = (long)ROUNDS * ranks;
  long double sum = 0;
  memcpy(&sum, &exposed[4], sizeof sum);
  return totals[0] == all * (all - 1) / 2 && totals[1] == 1 &&
         (rank != 0 || (sum == half * all && exposed[8] == 2 && exposed[9] == 1));
}

static int an_access_waits_for_the_post(void) {
  MPI_Group all;
  MPI_Group other;
  MPI_Comm_group(WORLD, &all);
  MPI_Group_incl(all, 1, &partner, &other);
  int right = 1;
  for (int round = 1; round <= 3; round++) {
    if (sends) {
      MPI_Win_start(other, 0, window);
      MPI_Put(&round, 1, MPI_INT, partner, 0, 1, MPI_INT, window);
      MPI_Win_complete(window);
      continue;
    }
    for (const double start = MPI_Wtime(); MPI_Wtime() < start + 0.01;) MPI_Win_sync(window);
    right &= exposed[0] == round - 1;
    MPI_Win_post(other, 0, window);
    for (int ended = round == 1 && MPI_Win_wait(window) == MPI_SUCCESS; !ended;) MPI_Win_test(window, &ended);
    right &= exposed[0] == round;
  }
  MPI_Group_free(&other);
  MPI_Group_free(&all);
  return right;
}

static int a_target_need_not_call_mpi(void) {
  if (sends) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, partner, 0, window);
    MPI_Accumulate(&ranks, 1, MPI_INT, partner, 1, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_flush(partner, window);
    MPI_Put(&ranks, 1, MPI_INT, partner, 0, 1, MPI_INT, window);
    return MPI_Win_unlock(partner, window) == MPI_SUCCESS;
  }
  while (__atomic_load_n(&exposed[0], __ATOMIC_ACQUIRE) == 0) {
  }
  return exposed[1] == ranks;
}

// A few blocks go either way by turns, and many are left to the target.
static int strided_data_reaches_a_target_that_computes(int count) {
  if (!sends) {
    while (__atomic_load_n(&exposed[2 * LARGE - 1], __ATOMIC_ACQUIRE) == 0) {
    }
    return holds_runs(exposed, count, 1, 39);
  }
  MPI_Datatype column = runs_of(count, 1);
  int right = 1;
  MPI_Win_lock(MPI_LOCK_EXCLUSIVE, partner, 0, window);
  for (int round = 0; round < 40; round++) {
    fill_runs(out, count, 1, round);
    MPI_Put(out, 1, column, partner, 0, 1, column, window);
    MPI_Win_flush(partner, window);
    MPI_Get(in, 1, column, partner, 0, 1, column, window);
    MPI_Win_flush(partner, window);
    right &= holds_runs(in, count, 1, round);
  }
  MPI_Put(&ranks, 1, MPI_INT, partner, 2 * LARGE - 1, 1, MPI_INT, window);
  MPI_Type_free(&column);
  return MPI_Win_unlock(partner, window) == MPI_SUCCESS && right;
}

static int a_long_result_keeps_its_tail(void) {
  MPI_Datatype type = runs_of(8, 1);
  fill_runs(in, 8, 1, 1);
  MPI_Win_lock(MPI_LOCK_SHARED, partner, 0, window);
  MPI_Get_accumulate(NULL, 0, MPI_INT, in, 1, type, partner, 0, 4, MPI_INT, MPI_NO_OP, window);
  MPI_Win_unlock(partner, window);
  MPI_Type_free(&type);
  int right = 1;
  for (int i = 0; i < 8; i++) right &= in[place_of(i, 1)] == (i < 4 ? 0 : i + 1);
  return right;
}

static int misuse_is_an_error(void) {
  MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
  int right = class_of(MPI_Put(out, 1, MPI_INT, partner, 0, 1, MPI_INT, window)) == MPI_ERR_RMA_SYNC;
  right &= class_of(MPI_Win_unlock(partner, window)) == MPI_ERR_RMA_SYNC;
  MPI_Win_lock(MPI_LOCK_SHARED, partner, 0, window);
  right &= MPI_Win_flush(MPI_PROC_NULL, window) == MPI_SUCCESS;
  right &= class_of(MPI_Win_flush(ranks, window)) == MPI_ERR_RANK;
  right &= class_of(MPI_Get(in, 2, MPI_INT, partner, 2 * LARGE - 1, 2, MPI_INT, window)) == MPI_ERR_RMA_RANGE;
  return MPI_Win_unlock(partner, window) == MPI_SUCCESS && right;
}

static int allocated_and_dynamic_windows_work(void) {
  int* memory = NULL;
  MPI_Win allocated;
  MPI_Win dynamic;
  MPI_Win_allocate(sends ? 0 : sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &memory, &allocated);
  MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &dynamic);
  int right = 1;
  // The same address comes back as another region.
  for (int round = 1; round <= 2; round++) {
    MPI_Aint address = 0;
    MPI_Win_attach(dynamic, in, sizeof(int));
    MPI_Get_address(in, &address);
    MPI_Sendrecv_replace(&address, 1, MPI_AINT, partner, 0, partner, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_fence(0, allocated);
    MPI_Win_fence(0, dynamic);
    if (sends) MPI_Put(&round, 1, MPI_INT, partner, 0, 1, MPI_INT, allocated);
    MPI_Put(&round, 1, MPI_INT, partner, address, 1, MPI_INT, dynamic);
    MPI_Win_fence(0, allocated);
    MPI_Win_fence(0, dynamic);
    right &= in[0] == round && (sends || *memory == round);
    MPI_Win_detach(dynamic, in);
  }
  MPI_Win_free(&dynamic);
  MPI_Win_free(&allocated);
  return right;
}

static int fresh(void) {
  memset(exposed, 0, sizeof exposed);
  return MPI_Barrier(WORLD) == MPI_SUCCESS;
}

// The partner raises its flag only once it has a message that this rank must pack.
static int a_message_advances_between_epochs(int all) {
  MPI_Datatype type = runs_of(LARGE, 1);
  MPI_Request request = MPI_REQUEST_NULL;
  int flags[64] = {!sends};
  if (sends) {
    MPI_Isend(out, 1, type, partner, 0, WORLD, &request);
  } else {
    MPI_Recv(in, 1, type, partner, 0, WORLD, MPI_STATUS_IGNORE);
    __atomic_store_n(&exposed[0], 1, __ATOMIC_SEQ_CST);
  }
  for (const double end = MPI_Wtime() + 20; !flags[0] && MPI_Wtime() < end;) {
    all ? MPI_Win_lock_all(MPI_MODE_NOCHECK, window)
        : MPI_Win_lock(MPI_LOCK_SHARED, partner, MPI_MODE_NOCHECK, window);
    MPI_Get(flags, 64, MPI_INT, partner, 0, 64, MPI_INT, window);
    all ? MPI_Win_unlock_all(window) : MPI_Win_unlock(partner, window);
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Type_free(&type);
  return flags[0];
}

static int a_rank_reaches_its_own_memory(void) {
  int own[2] = {0, 0}, got[2] = {0, 0};
  const int value = 7 + rank;
  MPI_Aint address = 0;
  MPI_Get_address(&own[1], &address);
  MPI_Win windows[2] = {window};
  MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &windows[1]);
  MPI_Win_attach(windows[1], own, sizeof own);
  for (int i = 0; i < 2; i++) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, windows[i]);
    MPI_Put(&value, 1, MPI_INT, rank, i == 0 ? 3 : address, 1, MPI_INT, windows[i]);
    MPI_Win_flush(rank, windows[i]);
    MPI_Get(&got[i], 1, MPI_INT, rank, i == 0 ? 3 : address, 1, MPI_INT, windows[i]);
    MPI_Win_unlock(rank, windows[i]);
  }
  MPI_Win_free(&windows[1]);
  return exposed[3] == value && own[0] == 0 && own[1] == value && got[0] == value && got[1] == value;
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  begin_checks();
  MPI_Win_create(exposed, sizeof exposed, sizeof(int), MPI_INFO_NULL, WORLD, &window);
  CHECK(any_layout_meets_any_other(4));
  CHECK(any_layout_meets_any_other(LARGE));
  CHECK(fresh() && an_exclusive_lock_keeps_out_all_others());
  CHECK(fresh() && accumulates_are_atomic());
  CHECK(fresh() && an_access_waits_for_the_post());
  CHECK(fresh() && a_target_need_not_call_mpi());
  CHECK(fresh() && strided_data_reaches_a_target_that_computes(8));
  CHECK(fresh() && strided_data_reaches_a_target_that_computes(1000));
  CHECK(fresh() && a_long_result_keeps_its_tail());
  CHECK(fresh() && a_message_advances_between_epochs(0));
  CHECK(fresh() && a_message_advances_between_epochs(1));
  CHECK(fresh() && a_rank_reaches_its_own_memory());
  CHECK(misuse_is_an_error());
  CHECK(allocated_and_dynamic_windows_work());
  // MPI_Finalize frees the window that is left.
  return end_checks();
}
