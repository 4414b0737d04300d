// libfabric's interface, as one binary built against 1.17 must see it in every later release.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <atomic>
#include <memory>
#include <string_view>

#include "base/error.hpp"

namespace sennit::provider {

constexpr const char* provider_name = "sennit";

/// Values that 1.17 does not define, or that later releases deprecate.
namespace abi {
constexpr int mr_basic = 1;
constexpr int mr_scalable = 2;
constexpr std::uint64_t getinfo_core_only = std::uint64_t{1} << 59;
constexpr std::uint64_t mr_dmabuf = std::uint64_t{1} << 40;
constexpr std::uint32_t error_entry_has_source = FI_VERSION(1, 20);

enum Option : int {
  cuda_api_permitted = 10,
  shared_memory_permitted,
  max_message_size,
  max_tagged_size,
  max_rma_size,
  max_atomic_size,
  inject_message_size,
  inject_tagged_size,
  inject_rma_size,
  inject_atomic_size,
};

/// What fi_mr_attr::mr_iov points to under mr_dmabuf.
struct Dmabuf {
  int descriptor;
  std::uint64_t offset;
  std::size_t size;
  std::byte* base;
};

/// fi_cq_err_entry as far as every release has it; from 1.20 on, the source address follows.
struct ErrorEntry {
  fi_cq_tagged_entry entry;
  std::size_t overflow;
  int error;
  int provider_error;
  void* data;
  std::size_t data_size;
};
}  // namespace abi

/// The positive FI_E* number for a code.
int fabric_errno(Errc code) noexcept;

/// Writes to libfabric's log, which prints only what FI_LOG_LEVEL asks for.
void log_warning(std::string_view text) noexcept;

/// Inside a catch block: logs the exception in flight and returns its negative FI_E* number.
[[gnu::cold, gnu::noinline]] int report_exception() noexcept;

/// No exception may reach a caller in C.
template <typename Call>
auto boundary(Call&& call) noexcept -> decltype(call()) {
  try {
    return call();
  } catch (...) {
    return report_exception();
  }
}

/// Fills any slot of an operations table with a function that answers -FI_ENOSYS.
constexpr struct {
  template <typename Result, typename... Arguments>
  using Function = Result (*)(Arguments...);

  template <typename Result, typename... Arguments>
  constexpr operator Function<Result, Arguments...>() const {  // NOLINT(google-explicit-constructor)
    return [](Arguments...) -> Result { return -FI_ENOSYS; };
  }
} unsupported;

/// The base of each object that libfabric hands to the program; `Handle` is its fid_* struct.
template <typename Self, typename Handle>
class Object : public Handle {
 public:
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  static Self& of(Handle* handle) { return static_cast<Self&>(*handle); }
  static Self& of(::fid* generic) { return of(reinterpret_cast<Handle*>(generic)); }

  int bind(::fid* /*other*/, std::uint64_t /*flags*/) { return -FI_ENOSYS; }
  int control(int /*command*/, void* /*argument*/) { return -FI_ENOSYS; }

  /// The objects that depend on this one. It cannot be closed while there are any.
  std::atomic<unsigned> users{0};

 protected:
  Object(std::size_t kind, void* context) : Handle{} { this->fid = {kind, context, &operations}; }
  ~Object() = default;

 private:
  static int close(::fid* self) {
    if (of(self).users > 0) return -FI_EBUSY;
    delete &of(self);
    return 0;
  }
  static int bind_to(::fid* self, ::fid* other, std::uint64_t flags) {
    return other == nullptr ? -FI_EINVAL : boundary([&] { return of(self).bind(other, flags); });
  }
  static int take_command(::fid* self, int command, void* argument) {
    return boundary([&] { return of(self).control(command, argument); });
  }

  // fi_tostr prints an object's address by itself only if the slot for text is null.
  static inline fi_ops operations{sizeof(fi_ops), close,   bind_to,    take_command,
                                  unsupported,    nullptr, unsupported};
};

/// A pointer to an object that keeps it from being closed.
template <typename Used>
class Use {
 public:
  Use() = default;
  explicit Use(Used& used) : used_(&used) { ++used.users; }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() {
    if (used_ != nullptr) --used_->users;
  }

  /// It must be empty.
  void set(Used& used) {
    used_ = &used;
    ++used.users;
  }
  [[nodiscard]] Used* get() const { return used_; }
  Used* operator->() const { return used_; }
  explicit operator bool() const { return used_ != nullptr; }

 private:
  Used* used_ = nullptr;
};

/// Makes an object for one of libfabric's open calls.
template <typename Made, typename Handle, typename... Arguments>
int open_object(Handle** handle, Arguments&&... arguments) noexcept {
  return boundary([&] {
    *handle = std::make_unique<Made>(std::forward<Arguments>(arguments)...).release();
    return 0;
  });
}

/// What fi_cq_strerror and fi_eq_strerror answer. A negative error has no text in `data`.
const char* explain(int provider_error, const void* data, char* buffer, std::size_t size);

}  // namespace sennit::provider
