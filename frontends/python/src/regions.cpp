#include "regions.hpp"

#include <fmt/core.h>
#include <nanobind/stl/string.h>

#include <array>

#include "reports.hpp"

namespace sennit::python {
namespace {

using namespace nb::literals;

/// Holds the arrays of a dict or list, for sennit/_models.py.
struct Views {
  nb::tuple add(nb::handle array) const {
    Layout layout;
    const View& view = *all->parts.emplace_back(source_of(array, &layout));
    return nb::make_tuple(reinterpret_cast<std::uintptr_t>(view.bytes.data()), view.bytes.size(),
                          view.read_only, layout.shape, layout.strides, layout.item_size, layout.type);
  }

  std::shared_ptr<View> all = std::make_shared<View>();
};

[[noreturn]] void reject_closed() { reject("this region is closed, and has let go of its buffer"); }

nb::bytes handle_of(const Region& region) {
  return nb::bytes(region.handle().data(), region.handle().size());
}

std::shared_ptr<Region> open_region(const Owner& owner, Buffer bytes, bool read_only) {
  const Endpoint& endpoint = owner->endpoint;
  return std::make_shared<Region>(unwrap(without_gil(
      [&] { return read_only ? endpoint.register_read_only(bytes) : endpoint.register_memory(bytes); })));
}

PyRegion register_tensors(const Owner& owner, const nb::object& tensors, bool read_only) {
  PyRegion made{.owner = owner,
                .view = view_of_tensors(tensors),
                .tensors = tensors,
                .several = true,
                .read_only = read_only};
  const nb::object spans = tensors.attr("spans")(read_only);
  owner->settle(*made.view, Waiter::caller);
  nb::list handles;
  for (const nb::handle span : spans) {
    const Buffer bytes(PyLong_AsVoidPtr(nb::object(span[0]).ptr()), nb::cast<std::size_t>(span[1]));
    handles.append(handle_of(*made.regions.emplace_back(open_region(owner, bytes, read_only))));
  }
  made.handle = nb::cast<nb::bytes>(tensors.attr("handle")(spans, handles));
  return made;
}

void close_region(PyRegion& self) {
  without_gil([&] {
    for (const std::shared_ptr<Region>& region : self.regions) region->close();
    return true;
  });
  self.closed = true;
  if (self.view && self.view->allocation) return;
  const std::shared_ptr<View> view = std::move(self.view);
  const nb::object tensors = std::move(self.tensors);
}

std::size_t region_size(const PyRegion& self) {
  std::size_t size = 0;
  for (const std::shared_ptr<Region>& region : self.regions) size += region->bytes().size();
  return size;
}

std::string repr_of_region(const PyRegion& self) {
  const Device device = self.regions.front()->device();
  const bool on_device = device.kind != MemoryKind::host && !self.several;
  return fmt::format(
      "<sennit.Region: {}{}{}{}{}>", size_text(region_size(self)),
      self.tensors.is_valid() ? " in " + count_text(nb::len(self.tensors), "tensor") : "",
      on_device ? fmt::format(" on {}:{}", device.kind == MemoryKind::cuda ? "cuda" : "rocm", device.index)
                : "",
      self.read_only ? ", read-only" : "", self.closed || self.owner->closed ? ", closed" : "");
}

int export_region(PyObject* object, Py_buffer* buffer, int flags) {
  const PyRegion* self = nb::inst_ready(object) ? nb::inst_ptr<PyRegion>(object) : nullptr;
  if (self != nullptr && self->view && self->view->allocation &&
      self->regions.front()->device().kind == MemoryKind::host)
    return PyBuffer_FillInfo(buffer, object, self->view->bytes.data(), std::ssize(self->view->bytes), 0,
                             flags);
  buffer->obj = nullptr;
  PyErr_SetString(
      PyExc_BufferError,
      "only host memory from allocate() is a buffer. Use the array that was registered, or DLPack.");
  return -1;
}

int dlpack_device_of(MemoryKind kind) {
  return kind == MemoryKind::host   ? nb::device::cpu::value
         : kind == MemoryKind::cuda ? nb::device::cuda::value
                                    : nb::device::rocm::value;
}

/// An object that speaks DLPack for the region's memory.
nb::object array_of(nb::pointer_and_handle<PyRegion> self) {
  const std::shared_ptr<View>& view = self.p->view;
  if (!view || !view->allocation)
    throw nb::buffer_error("only memory from allocate() can be viewed. Use the array that was registered.");
  const Device device = self.p->regions.front()->device();
  return nb::cast(nb::ndarray<nb::array_api, std::uint8_t>(view->bytes.data(), {view->bytes.size()}, self.h,
                                                           {}, nb::dtype<std::uint8_t>(),
                                                           dlpack_device_of(device.kind), device.index));
}

}  // namespace

std::shared_ptr<View> source_of(nb::handle object, Layout* layout) {
  if (!nb::isinstance<PyRegion>(object)) return view_of(object, layout);
  const auto& region = nb::cast<const PyRegion&>(object);
  if (region.several) reject("this region holds a dict or list, and one buffer is needed here");
  if (!region.view) reject_closed();
  if (layout != nullptr) *layout = {nb::make_tuple(region.view->bytes.size()), nb::none(), 1, nb::str("B")};
  return region.view;
}

std::shared_ptr<View> sink_of(nb::handle object, const char* remedy) {
  std::shared_ptr<View> view = source_of(object);
  if (view->read_only) reject(fmt::format("this buffer is read-only. {}", remedy));
  return view;
}

nb::object tensors_of(nb::handle object) {
  if (nb::isinstance<PyRegion>(object)) {
    const auto& region = nb::cast<const PyRegion&>(object);
    if (region.several && !region.view) reject_closed();
    return region.tensors;
  }
  const bool several = PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()) ||
                       PyDict_Check(object.ptr()) ||
                       (PyObject_CheckBuffer(object.ptr()) == 0 && !nb::hasattr(object, "__dlpack__") &&
                        nb::hasattr(object, "items"));
  return several ? call("sennit._models", "LocalTensors", object) : nb::object();
}

std::shared_ptr<View> view_of_tensors(nb::handle tensors) {
  return nb::cast<const Views&>(tensors.attr("views")).all;
}

PyRegion register_region(const Owner& owner, nb::handle buffer, bool read_only) {
  if (const nb::object tensors = tensors_of(buffer); tensors.is_valid())
    return register_tensors(owner, tensors, read_only);
  const std::shared_ptr<View> view =
      read_only ? source_of(buffer) : sink_of(buffer, "Pass read_only=True to let peers only read it.");
  owner->settle(*view, Waiter::caller);
  const std::shared_ptr<Region> region = open_region(owner, view->bytes, read_only);
  return {.owner = owner,
          .view = view,
          .read_only = read_only,
          .handle = handle_of(*region),
          .regions = {region}};
}

PyRegion allocate_region(const Owner& owner, nb::handle nbytes, nb::handle device, bool read_only) {
  const std::size_t size = unsigned_of(nbytes, "nbytes");
  const nb::object place = call("sennit._arrays", "parse_device", device);
  const Device where{static_cast<MemoryKind>(nb::cast<int>(place[0])), nb::cast<int>(place[1])};
  const Endpoint& endpoint = owner->endpoint;
  auto view = std::make_shared<View>();
  view->allocation = std::make_shared<Region>(
      unwrap(without_gil([&] { return endpoint.allocate(size, where, read_only); })));
  view->bytes = view->allocation->bytes();
  if (where.kind != MemoryKind::host) view->on_device = place;
  return {.owner = owner,
          .view = view,
          .read_only = read_only,
          .handle = handle_of(*view->allocation),
          .regions = {view->allocation}};
}

void define_region(nb::module_& module) {
  nb::class_<Views>(module, "_Views").def(nb::init<>()).def("add", &Views::add, "array"_a.none());
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_region)}, {}}};
  nb::class_<PyRegion>(module, "Region", "Memory that peers can read and write.",
                       nb::type_slots(slots.data()))
      .def_ro("handle", &PyRegion::handle)
      .def_prop_ro("size", region_size)
      .def(
          "numpy",
          [](nb::handle self, nb::handle dtype, nb::handle shape) {
            return call("sennit._arrays", "as_numpy", self, dtype, shape);
          },
          "dtype"_a = "uint8", "shape"_a = -1)
      .def(
          "tensor",
          [](nb::handle self, nb::handle dtype, nb::handle shape) {
            return call("sennit._arrays", "as_tensor", self, dtype, shape);
          },
          "dtype"_a = nb::none(), "shape"_a = -1)
      .def("__dlpack__",
           [](nb::pointer_and_handle<PyRegion> self, const nb::kwargs& options) {
             // Sennit leaves no work on any stream, so the consumer has nothing to wait for.
             if (options.contains("stream")) nb::del(options["stream"]);
             return array_of(self).attr("__dlpack__")(**options);
           })
      .def("__dlpack_device__",
           [](const PyRegion& self) {
             return nb::make_tuple(dlpack_device_of(self.regions.front()->device().kind),
                                   self.regions.front()->device().index);
           })
      .def("close", close_region)
      .def("__repr__", repr_of_region)
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__", [](PyRegion& self, const nb::args& /*exception*/) { close_region(self); });
}

}  // namespace sennit::python
