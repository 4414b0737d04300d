// Python's objects as the C++ API's arguments, and its errors as exceptions. All of it needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "sennit/sennit.hpp"
#include "storage_hold.hpp"

namespace sennit::python {

namespace nb = nanobind;

/// Bytes that are not UTF-8, as in a peer's name, are replaced.
nb::object text_of(std::string_view text);
nb::object exception_of(const Error& error);

[[noreturn]] void raise(const Error& error);
[[noreturn]] inline void reject(const std::string& text) { raise({Errc::invalid_argument, text}); }

/// For a call of sennit.h.
inline void check(sennit_status status) {
  if (status != SENNIT_OK) raise(detail::error_of(status));
}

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
  bool pinned = false;   ///< It is host memory that a GPU's stream may have copies queued on.
  nb::object on_device;  ///< The array, if it is a GPU's and may have work queued on it.
  StorageHold storage;
  Py_buffer exported{};
  nb::ndarray<nb::ro> tensor;
  std::shared_ptr<Region> allocation;
  std::vector<std::shared_ptr<View>>
      parts;  ///< For the tensors of a dict or list, and then it has nothing else.
};

/// How an array lies in its memory. One that has only __cuda_array_interface__ leaves it empty.
struct Layout {
  nb::object shape = nb::none();
  nb::object strides = nb::none();  ///< In bytes. None in C order.
  std::size_t item_size = 0;
  nb::object type = nb::none();  ///< A format of the struct module, or DLPack's code.
};

/// From the buffer protocol, DLPack or __cuda_array_interface__. It must be one run of bytes in C order,
/// unless the caller asks for its layout and checks that.
std::shared_ptr<View> view_of(nb::handle object, Layout* layout = nullptr);
/// Bytes that sennit.h copies during the call.
std::shared_ptr<View> small_bytes_of(nb::handle object, const char* name);

/// Whether an endpoint that has just opened takes device memory.
bool devices_are_known();
/// Who waits for the work that is queued on a GPU's array.
enum class Waiter : std::uint8_t { nobody, request, caller };
/// Readies a GPU's array for a post on an endpoint that opened with `devices_known`.
void settle_on_device(const View& view, const Endpoint& endpoint, bool devices_known, Waiter waiter);

/// An integer, or a list or array of integers.
class Integers {
 public:
  Integers(nb::handle object, const char* name);
  [[nodiscard]] Numbers numbers() const { return is_list_ ? Numbers(list_) : Numbers(one_); }
  [[nodiscard]] std::span<const std::uint64_t> all() const { return is_list_ ? list_ : std::span(&one_, 1); }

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
