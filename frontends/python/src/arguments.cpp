#include "arguments.hpp"

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "memory/gpu/arrays.hpp"
#include "requests.hpp"

namespace sennit::python {
namespace {

[[noreturn]] void reject_layout() {
  reject(
      "this buffer is not contiguous in C order. Pass a contiguous copy (numpy.ascontiguousarray, "
      "Tensor.contiguous), or pass the whole array and name its parts by offsets.");
}

std::string type_of(nb::handle object) { return nb::inst_name(object).c_str(); }

/// None if there are no numbers.
template <typename Number>
nb::object tuple_of(const Number* numbers, std::size_t count, std::int64_t factor = 1) {
  if (numbers == nullptr && count > 0) return nb::none();
  nb::list all;
  for (const Number number : std::span(numbers, count)) all.append(number * factor);
  return nb::tuple(all);
}

template <typename Array>
bool is_contiguous(const Array& array) {
  std::int64_t expected = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) > 1 && array.stride(axis) != expected) return array.size() == 0;
    expected *= static_cast<std::int64_t>(array.shape(axis));
  }
  return true;
}

/// In a structure's format, the names of fields stand between colons.
bool holds_objects(const char* format) {
  bool in_name = false;
  for (; format != nullptr && *format != '\0'; ++format) {
    in_name ^= *format == ':';
    if (*format == 'O' && !in_name) return true;
  }
  return false;
}

bool take_exported(nb::handle object, View& view, Layout* layout) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return false;
  // NumPy cannot give the format of some types, such as dates and bfloat16.
  for (const int request : {PyBUF_RECORDS_RO, PyBUF_STRIDED_RO}) {
    if (PyObject_GetBuffer(object.ptr(), &view.exported, request) != 0) {
      PyErr_Clear();
      continue;
    }
    const bool by_type =
        view.exported.format == nullptr &&
        nb::getattr(nb::getattr(object, "dtype", nb::none()), "hasobject", nb::none()).is(Py_True);
    if (by_type || holds_objects(view.exported.format))
      reject(
          "this array holds references to Python objects, which mean nothing to a peer. Serialise it first.");
    if (const Py_buffer& buffer = view.exported; layout != nullptr) {
      *layout = {tuple_of(buffer.shape, buffer.ndim), tuple_of(buffer.strides, buffer.ndim),
                 static_cast<std::size_t>(buffer.itemsize),
                 text_of(buffer.format == nullptr ? "B" : buffer.format)};
    } else if (PyBuffer_IsContiguous(&buffer, 'C') == 0) {
      reject_layout();
    }
    view.bytes = {view.exported.buf, static_cast<std::size_t>(view.exported.len)};
    view.read_only = view.exported.readonly != 0;
    return true;
  }
  return false;
}

void take_capsule(nb::handle capsule, View& view, Layout* layout) {
  nb::ndarray<> writable;
  view.read_only = !nb::try_cast(capsule, writable, false);
  if (view.read_only) {
    view.tensor = nb::cast<nb::ndarray<nb::ro>>(capsule, false);
  } else {
    view.tensor = nb::ndarray<nb::ro>(writable);
  }
  const std::size_t bits = std::size_t{view.tensor.dtype().bits} * view.tensor.dtype().lanes;
  if (const auto& tensor = view.tensor; layout != nullptr) {
    const std::size_t item_size = (bits + 7) / 8;
    *layout = {tuple_of(tensor.shape_ptr(), tensor.ndim()),
               tuple_of(tensor.stride_ptr(), tensor.ndim(), static_cast<std::int64_t>(item_size)), item_size,
               nb::int_(int{tensor.dtype().code})};
  } else if (!is_contiguous(tensor)) {
    reject_layout();
  }
  view.bytes = {const_cast<void*>(view.tensor.data()), (view.tensor.size() * bits + 7) / 8};
}

void reject_null(const void* address, std::size_t size) {
  if (address == nullptr && size > 0)
    reject(fmt::format("this buffer has {} bytes at a null pointer. Pass one that holds its data.", size));
}

/// Runs a call of the memory layer, which throws errors of its own, and raises them.
template <typename Call>
void with_devices(Call&& call) {
  const std::optional<Error> error = without_gil([&]() -> std::optional<Error> {
    try {
      call();
      return std::nullopt;
    } catch (const Error& thrown) {
      return thrown;
    } catch (const std::exception& thrown) {
      return Error(Errc::exhausted, thrown.what());
    }
  });
  if (error) raise(*error);
}

/// Returns the vendor if the array says that it is a GPU's, with Kind::host for one that it does not name.
std::optional<memory::Kind> take_array(nb::handle object, View& view, Layout* layout) {
  view.storage.take(object);
  const nb::object found = call("sennit._arrays", "describe", object);
  if (nb::isinstance<nb::tuple>(found)) {
    if (layout == nullptr && !nb::cast<bool>(found[3])) reject_layout();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    view.bytes = {reinterpret_cast<void*>(nb::cast<std::uintptr_t>(found[0])),
                  nb::cast<std::size_t>(found[1])};
    view.read_only = nb::cast<bool>(found[2]);
    return memory::Kind::host;
  }
  take_capsule(found, view, layout);
  const int type = view.tensor.device_type();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) return memory::Kind::cuda;
  if (type == nb::device::rocm::value) return memory::Kind::rocm;
  view.pinned = nb::cast<bool>(call("sennit._arrays", "is_pinned", object));
  return std::nullopt;
}

template <typename Element>
void widen(const nb::ndarray<nb::ro, nb::device::cpu>& array, std::vector<std::uint64_t>& to) {
  const std::int64_t step = array.ndim() == 1 ? array.stride(0) : 1;
  const auto* from = static_cast<const std::byte*>(array.data());
  for (std::size_t i = 0; i < to.size(); ++i) {
    Element element{};
    std::memcpy(&element, from + static_cast<std::int64_t>(i * sizeof element) * step, sizeof element);
    to[i] = static_cast<std::uint64_t>(element);  // NOLINT(bugprone-signed-char-misuse)
  }
}

template <typename Signed>
void widen(const nb::ndarray<nb::ro, nb::device::cpu>& array, bool is_signed,
           std::vector<std::uint64_t>& to) {
  return is_signed ? widen<Signed>(array, to) : widen<std::make_unsigned_t<Signed>>(array, to);
}

}  // namespace

nb::object text_of(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal(decoded);
}

nb::object exception_of(const Error& error) {
  return call("sennit._errors", "make", static_cast<int>(error.code()), text_of(error.what()));
}

void raise(const Error& error) {
  // A wait that Ctrl-C ended has its exception already.
  if (PyErr_Occurred() == nullptr) {
    const nb::object exception = exception_of(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
  throw nb::python_error();
}

std::shared_ptr<View> view_of(nb::handle object, Layout* layout) {
  auto view = std::make_shared<View>();
  const auto vendor = take_exported(object, *view, layout) ? std::nullopt : take_array(object, *view, layout);
  reject_null(view->bytes.data(), view->bytes.size());
  if (vendor && !view->bytes.empty()) {
    with_devices([&] { memory::require_known(view->bytes.data(), *vendor); });
    view->on_device = nb::borrow(object);
  }
  return view;
}

std::shared_ptr<View> small_bytes_of(nb::handle object, const char* name) {
  // A region has the buffer protocol, but may be a GPU's.
  if (PyObject_CheckBuffer(object.ptr()) == 0 || nb::inst_check(object))
    throw nb::type_error(fmt::format("{} takes bytes, not {}", name, type_of(object)).c_str());
  return view_of(object);
}

bool devices_are_known() { return memory::devices_present(); }

void settle_on_device(const View& view, const Endpoint& endpoint, bool devices_known, Waiter waiter) {
  if (!devices_known) {
    raise({Errc::unsupported,
           "this endpoint was opened before a GPU's driver could be found, so it takes only host memory. "
           "Open it after the array's library has loaded the driver."});
  }
  if (waiter == Waiter::nobody || view.bytes.empty()) return;
  for (const nb::handle stream : call("sennit._arrays", "streams_of", view.on_device)) {
    const std::uint64_t handle = word_of(stream, "an array's stream");
    with_devices([&] {
      if (waiter == Waiter::caller) return memory::wait_for_stream(view.bytes.data(), handle);
      // A closed endpoint is for the post to report.
      const auto followed = endpoint.follow_stream(view.bytes, std::bit_cast<void*>(handle));
      if (!followed && followed.code() != Errc::canceled) throw Error(followed.error());
    });
  }
}

std::uint64_t word_of(nb::handle object, const char* name) {
  const nb::object number = nb::steal(PyNumber_Index(object.ptr()));
  if (!number.is_valid()) {
    PyErr_Clear();
    throw nb::type_error(fmt::format("{} takes integers, not {}", name, type_of(object)).c_str());
  }
  std::uint64_t word = 0;
  std::int64_t negative = 0;
  if (nb::try_cast(number, word)) return word;
  if (nb::try_cast(number, negative)) return static_cast<std::uint64_t>(negative);
  raise({Errc::out_of_range, fmt::format("{} has a value that does not fit in 64 bits", name)});
}

std::uint64_t unsigned_of(nb::handle object, const char* name) {
  const std::uint64_t word = word_of(object, name);
  if (static_cast<std::int64_t>(word) < 0 && object < nb::int_(0))
    reject(fmt::format("{} cannot be negative, and is {}", name, static_cast<std::int64_t>(word)));
  return word;
}

Integers::Integers(nb::handle object, const char* name) {
  const bool is_sequence = PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  if (!is_sequence && !PyLong_Check(object.ptr()) && take_array(object)) {
    read_array(name);
  } else if (is_sequence || (!PyIndex_Check(object.ptr()) && nb::isinstance<nb::iterable>(object))) {
    for (const nb::handle element : object) converted_.push_back(word_of(element, name));
    list_ = converted_;
  } else if (!array_.is_valid() && nb::hasattr(object, "__dlpack__")) {
    throw nb::type_error(fmt::format("{} takes an array of integers in host memory", name).c_str());
  } else {
    one_ = word_of(object, name);
    is_list_ = false;
  }
}

bool Integers::take_array(nb::handle object) {
  nb::object source = nb::borrow(object);
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    storage_.take(object);
  } else if (PyObject* view = PyMemoryView_FromObject(object.ptr())) {
    source = nb::steal(view);  // nanobind needs strides, which ctypes leaves out and a memoryview adds.
  } else {
    PyErr_Clear();
  }
  return nb::try_cast(source, array_, false) && array_.ndim() > 0;
}

void Integers::read_array(const char* name) {
  if (array_.size() == 0) return;
  reject_null(array_.data(), array_.nbytes());
  const auto code = static_cast<nb::dlpack::dtype_code>(array_.dtype().code);
  const bool is_signed = code == nb::dlpack::dtype_code::Int;
  if (!is_signed && code != nb::dlpack::dtype_code::UInt)
    throw nb::type_error(
        fmt::format("{} takes an array of integers, and this one has another type", name).c_str());
  const bool contiguous = is_contiguous(array_);
  if (!contiguous && array_.ndim() > 1) reject(fmt::format("{} is not contiguous. Flatten it.", name));
  const std::size_t bits = array_.dtype().bits;
  if (contiguous && bits == 64 && reinterpret_cast<std::uintptr_t>(array_.data()) % 8 == 0) {
    list_ = {static_cast<const std::uint64_t*>(array_.data()), array_.size()};
    return;
  }
  converted_.resize(array_.size());
  list_ = converted_;
  if (bits == 8) return widen<std::int8_t>(array_, is_signed, converted_);
  if (bits == 16) return widen<std::int16_t>(array_, is_signed, converted_);
  if (bits == 32) return widen<std::int32_t>(array_, is_signed, converted_);
  widen<std::int64_t>(array_, is_signed, converted_);
}

Timeout timeout_of(std::optional<double> seconds) {
  if (seconds && std::isnan(*seconds))
    reject("the timeout is not a number. Give seconds, or None for no limit.");
  if (!seconds || *seconds > 1e9) return forever;
  return std::chrono::duration_cast<Timeout>(std::chrono::duration<double>(std::max(*seconds, 0.0)));
}

}  // namespace sennit::python
