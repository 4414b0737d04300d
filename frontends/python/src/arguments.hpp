// Python's objects as the C++ API's arguments, and its errors as exceptions. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "sennit/sennit.hpp"
#include "storage_hold.hpp"

namespace sennit::python {

namespace nb = nanobind;

[[noreturn]] void raise(const Error& error);

template <typename Value>
Value unwrap(Result<Value>&& result) {
  if (!result) raise(result.error());
  return std::move(result).value();
}

/// Calls a function of one of the package's Python files.
template <typename... Arguments>
nb::object call(const char* module, const char* function, Arguments&&... arguments) {
  return nb::module_::import_(module).attr(function)(std::forward<Arguments>(arguments)...);
}

/// Some memory, and what keeps it alive.
struct View {
  View() = default;
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() { PyBuffer_Release(&exported); }

  Buffer bytes;
  bool read_only = false;
  nb::object on_device;  ///< The array, if it is a GPU's and may have work queued on it.
  StorageHold storage;
  Py_buffer exported{};
  nb::ndarray<nb::ro> tensor;
  std::shared_ptr<Region> allocation;
};

/// From the buffer protocol, DLPack or __cuda_array_interface__. It must be one run of bytes.
std::shared_ptr<View> view_of(nb::handle object);

/// Whether an endpoint that has just opened takes device memory.
bool devices_are_known();
/// Readies a GPU's array for a post on an endpoint that opened with `devices_known`.
void settle_on_device(const View& view, bool devices_known, bool synchronize);

/// An integer, or a list or array of integers.
class Integers {
 public:
  Integers(nb::handle object, const char* name);
  [[nodiscard]] Numbers numbers() const { return is_list_ ? Numbers(list_) : Numbers(one_); }

 private:
  bool take_array(nb::handle object);
  void read_array(const char* name);

  bool is_list_ = true;
  std::uint64_t one_ = 0;
  std::span<const std::uint64_t> list_;
  std::vector<std::uint64_t> converted_;
  StorageHold storage_;
  nb::ndarray<nb::ro, nb::device::cpu> array_;
};

/// Any integer from -2**63 up to 2**64, in two's complement.
std::uint64_t word_of(nb::handle object, const char* name);
std::uint64_t unsigned_of(nb::handle object, const char* name);
/// Seconds, or None.
Timeout timeout_of(std::optional<double> seconds);

}  // namespace sennit::python
