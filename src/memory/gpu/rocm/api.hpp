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

  /// Throws "cannot ACTION: HSA_STATUS_...", with advice, unless the call succeeded.
  void check(hsa_status_t status, std::string_view action) const {
    if (status != HSA_STATUS_SUCCESS) raise(status, action);
  }
  [[noreturn]] void raise(hsa_status_t status, std::string_view action) const;
};

}  // namespace sennit::memory::rocm
