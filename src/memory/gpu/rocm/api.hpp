// The HSA runtime's functions, found at run time.
#pragma once

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <string_view>

#include "memory/gpu/driver.hpp"
#include "memory/gpu/library.hpp"

namespace sennit::memory::rocm {

// From ROCm 5.6, so older headers lack them.
using ExportDmabuf = hsa_status_t (*)(const void* address, size_t size, int* descriptor, uint64_t* offset);
constexpr int system_info_dmabuf_supported = 0x204;

/// hsa_amd_memory_copy_op_t of ROCm 7.13, as a linear copy of several entries with one signal for all.
struct CopyList {
  std::uint16_t version = 1;
  std::uint16_t type = 0;
  std::uint16_t count = 0;
  std::uint16_t traffic_class = 0;
  hsa_signal_t signal{};
  const void** from = nullptr;
  hsa_agent_t from_agent{};
  hsa_agent_t* to_agents = nullptr;
  void** to = nullptr;
  std::size_t* sizes = nullptr;
  std::array<std::uint64_t, 9> unused{};
};
static_assert(sizeof(CopyList) == 128);
using CopyBatch = hsa_status_t (*)(const CopyList* lists, uint32_t count, uint32_t dependencies,
                                   const hsa_signal_t* signals);

struct Api {
  Library library{rocm_library};

  SENNIT_REQUIRED(hsa_init);
  SENNIT_REQUIRED(hsa_status_string);
  SENNIT_REQUIRED(hsa_iterate_agents);
  SENNIT_REQUIRED(hsa_signal_create);
  SENNIT_REQUIRED(hsa_signal_destroy);
  SENNIT_REQUIRED(hsa_signal_load_scacquire);
  SENNIT_REQUIRED(hsa_signal_store_screlease);

  SENNIT_REQUIRED(hsa_amd_pointer_info);
  SENNIT_REQUIRED(hsa_amd_register_deallocation_callback);
  SENNIT_REQUIRED(hsa_amd_agent_iterate_memory_pools);
  SENNIT_REQUIRED(hsa_amd_memory_pool_get_info);
  SENNIT_REQUIRED(hsa_amd_memory_pool_allocate);
  SENNIT_REQUIRED(hsa_amd_memory_pool_free);
  SENNIT_REQUIRED(hsa_amd_memory_lock);
  SENNIT_REQUIRED(hsa_amd_memory_unlock);
  SENNIT_REQUIRED(hsa_amd_memory_async_copy);
  SENNIT_REQUIRED(hsa_amd_agents_allow_access);
  SENNIT_REQUIRED(hsa_amd_ipc_memory_create);
  SENNIT_REQUIRED(hsa_amd_ipc_memory_attach);
  SENNIT_REQUIRED(hsa_amd_ipc_memory_detach);

  // These take an int, since the attributes that we ask for lie outside the enumerations that they declare.
  hsa_status_t (*agent_info)(hsa_agent_t, int, void*) =
      reinterpret_cast<hsa_status_t (*)(hsa_agent_t, int, void*)>(library.require("hsa_agent_get_info"));
  hsa_status_t (*system_info)(int, void*) =
      reinterpret_cast<hsa_status_t (*)(int, void*)>(library.require("hsa_system_get_info"));
  ExportDmabuf export_dmabuf = reinterpret_cast<ExportDmabuf>(library.find("hsa_amd_portable_export_dmabuf"));
  CopyBatch copy_batch = reinterpret_cast<CopyBatch>(library.find("hsa_amd_memory_async_batch_copy"));

  /// Throws "cannot ACTION: HSA_STATUS_...", with advice, unless the call succeeded.
  void check(hsa_status_t status, std::string_view action) const {
    if (status != HSA_STATUS_SUCCESS) raise(status, action);
  }
  [[noreturn]] void raise(hsa_status_t status, std::string_view action) const;
};

std::unique_ptr<CopyQueue> open_signals(const Api& api, hsa_agent_t to, hsa_agent_t from);
/// See memory::mark_stream. The device has HIP's number.
std::unique_ptr<StreamMark> mark_hip_stream(int device, std::uintptr_t handle);

}  // namespace sennit::memory::rocm
