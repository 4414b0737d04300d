// libfabric, loaded at run time so that Sennit also runs where it is absent, and what its oldest supported
// headers lack.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace sennit::transport::ofi {

/// The few exported functions. The rest of the API is inline calls through objects.
struct Library {
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_fabric) fabric;
  decltype(&fi_strerror) strerror;
  std::uint32_t version;  ///< Of the API that rails are opened with.
};

/// The copy that the process already has, or else the system's. Throws if there is none.
const Library& library();

struct FreeInfo {
  void operator()(fi_info* info) const { library().freeinfo(info); }
};
using Info = std::unique_ptr<fi_info, FreeInfo>;

/// A copy of one entry; an empty entry for null.
Info duplicate(const fi_info* info);

struct Close {
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <typename Object>
using Owned = std::unique_ptr<Object, Close>;

/// The text for an error number of either sign.
std::string explain(long result);

/// Throws "CALL: TEXT" if the result is negative.
void check(std::string_view call, long result);

/// Owns what `open(Object**)` makes, or throws.
template <typename Object, typename Open>
Owned<Object> open_object(std::string_view call, Open&& open) {
  Object* object = nullptr;
  check(call, open(&object));
  return Owned<Object>(object);
}

namespace newer {

constexpr int cuda_api_permitted = 10;
constexpr int shared_memory_permitted = 11;
constexpr int max_message_size = 12;
constexpr int max_rma_size = 14;
/// Whether efa does them in software, for want of a NIC that can.
constexpr int efa_emulated_read = -(0xefa << 16) + 1;
constexpr int efa_emulated_write = -(0xefa << 16) + 2;
/// Controls of a cxi domain. Each takes a bool.
constexpr int cxi_set_optimized_regions = -(0xccc << 16) + 5;
constexpr int cxi_set_key_cache = -(0xccc << 16) + 7;

/// libfabric's flag for providers that open others: this registration is to bypass the cache.
constexpr std::uint64_t uncached_flag = std::uint64_t{1} << 60;

constexpr std::uint32_t dmabuf_version = FI_VERSION(1, 20);
constexpr std::uint64_t dmabuf_flag = std::uint64_t{1} << 40;
struct Dmabuf {
  int descriptor;
  std::uint64_t offset;
  std::size_t size;
  void* base;
};

/// A structure that the caller allocates, with zeroed room for the fields that later versions append.
template <typename Structure>
struct Padded : Structure {
  std::uint64_t appended[8];
};

}  // namespace newer

}  // namespace sennit::transport::ofi
