// Messages and windows in device memory, which faults if the processor touches it.
#include <cuda.h>

#include "checks.h"

enum { LARGE = 1 << 18 };
static int host[2 * LARGE];
static CUdeviceptr out, in;

static void upload(int count) {
  fill_runs(host, count, 0, rank);
  cuMemcpy(out, (CUdeviceptr)host, count * sizeof(int));
  cuCtxSynchronize();
}

static int came_from_the_partner(int count) {
  memset(host, 0, sizeof host);
  cuMemcpy((CUdeviceptr)host, in, count * sizeof(int));
  cuMemcpy(in, (CUdeviceptr)(host + count), count * sizeof(int));
  cuCtxSynchronize();
  return holds_runs(host, count, 0, partner);
}

static int a_message_arrives(int count) {
  upload(count);
  MPI_Sendrecv((void*)out, count, MPI_INT, partner, 0, (void*)in, count, MPI_INT, partner, 0, WORLD,
               MPI_STATUS_IGNORE);
  return came_from_the_partner(count);
}

static int strided_host_data_arrives(int count) {
  MPI_Datatype type = runs_of(count, 1);
  fill_runs(host, count, 1, rank);
  MPI_Sendrecv(host, 1, type, partner, 0, (void*)in, count, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Type_free(&type);
  return came_from_the_partner(count);
}

static int a_buffered_send_arrives(int count) {
  static char room[sizeof host];
  MPI_Buffer_attach(room, sizeof room);
  upload(count);
  MPI_Bsend((void*)out, count, MPI_INT, partner, 0, WORLD);
  MPI_Recv((void*)in, count, MPI_INT, partner, 0, WORLD, MPI_STATUS_IGNORE);
  void* detached = NULL;
  int size = 0;
  MPI_Buffer_detach(&detached, &size);
  return came_from_the_partner(count);
}

static int a_broadcast_arrives(int count) {
  for (int i = 0; i < 100; i++) MPI_Barrier(WORLD);
  upload(count);
  for (int root = 0; root < ranks; root++)
    MPI_Bcast(root == partner ? (void*)in : root == rank ? (void*)out : host, count, MPI_INT, root, WORLD);
  return came_from_the_partner(count);
}

static int a_write_arrives(int count, int accumulates) {
  upload(count);
  MPI_Win window;
  MPI_Win_create((void*)in, LARGE * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
  MPI_Win_fence(0, window);
  accumulates ? MPI_Accumulate((void*)out, count, MPI_INT, partner, 0, count, MPI_INT, MPI_SUM, window)
              : MPI_Put((void*)out, count, MPI_INT, partner, 0, count, MPI_INT, window);
  MPI_Win_fence(0, window);
  MPI_Win_free(&window);
  return came_from_the_partner(count);
}

static int a_fetch_lands_on_the_device(int count) {
  static int exposed[2 * LARGE];
  fill_runs(exposed, count, 0, rank);
  MPI_Win window;
  MPI_Win_create(exposed, sizeof exposed, sizeof(int), MPI_INFO_NULL, WORLD, &window);
  MPI_Win_fence(0, window);
  MPI_Get_accumulate((void*)out, count, MPI_INT, (void*)in, count, MPI_INT, partner, 0, count, MPI_INT,
                     MPI_MAX, window);
  MPI_Win_fence(0, window);
  MPI_Win_free(&window);
  return came_from_the_partner(count);
}

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  begin_checks();
  CUcontext context = NULL;
  CHECK(cuInit(0) == CUDA_SUCCESS && cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS &&
        cuCtxPushCurrent(context) == CUDA_SUCCESS && cuMemAlloc(&out, sizeof host) == CUDA_SUCCESS &&
        cuMemAlloc(&in, sizeof host) == CUDA_SUCCESS);
  const int sizes[] = {2, 4096, LARGE};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    CHECK(a_message_arrives(sizes[i]));
    CHECK(strided_host_data_arrives(sizes[i]));
    CHECK(a_buffered_send_arrives(sizes[i]));
    CHECK(a_broadcast_arrives(sizes[i]));
    CHECK(a_write_arrives(sizes[i], 0));
    CHECK(a_write_arrives(sizes[i], 1));
    CHECK(a_fetch_lands_on_the_device(sizes[i]));
  }
  return end_checks();
}
