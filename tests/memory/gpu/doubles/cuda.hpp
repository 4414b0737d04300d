// A strict double of libcuda.so.1. Each definition is checked against its declaration in cuda.h.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <cstring>
#include <deque>

#include "board.hpp"

struct CUctx_st {
  int device = 0;
  unsigned flags = 0;
  std::set<CUcontext> peers;
  std::set<CUstream> streams;
};

namespace gpu_double {

constexpr unsigned fabric_handle = 8;  // CU_MEM_HANDLE_TYPE_FABRIC, from CUDA 12.3.

struct Reservation {
  Address base;
  std::size_t size;
};

struct State {
  bool started = false;
  std::array<CUctx_st, device_count> primary{{{0}, {1}}};
  std::map<Address, Reservation> reservations;
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
};

inline State& state() {
  static auto* instance = new State;
  return *instance;
}

inline thread_local std::vector<CUcontext> contexts;
inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

inline CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }
inline bool valid(CUdevice device) { return device >= 0 && device < device_count; }

/// For the calls that spoil another thread's graph capture, unless this thread's mode is relaxed.
inline void require_relaxed() {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) broken_rule("a call could spoil a graph capture");
}

template <typename Value>
void put(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace gpu_double

// A call that the test makes fail answers as a full or a faulty device would.
#define ENTER(failure)                                     \
  const std::lock_guard lock(board().mutex);               \
  if (!state().started) return CUDA_ERROR_NOT_INITIALIZED; \
  if (board().fails(__func__)) return failure
#define ENTER_IN_CONTEXT(failure) \
  ENTER(failure);                 \
  if (current() == nullptr) return CUDA_ERROR_INVALID_CONTEXT
