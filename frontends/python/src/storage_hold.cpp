#include "storage_hold.hpp"

#include <unordered_map>

#include "arguments.hpp"

namespace sennit::python {
namespace {

/// What all the holds on one storage share.
struct Held {
  std::size_t holds = 0;
  bool was_resizable = false;
  nb::object attributes;  ///< The storage's own __dict__.
  nb::object overrides;   ///< The entries that were put there.
};

/// Never destroyed, since a hold can outlive this module's static objects.
std::unordered_map<bool*, Held>& held_storages() {
  static auto* storages = new std::unordered_map<bool*, Held>;
  return *storages;
}

}  // namespace

void StorageHold::take(nb::handle array) {
  const nb::object found = call("sennit._tensors", "storage_of", array);
  if (found.is_none()) return;
  const nb::object attributes = found[0].attr("__dict__");
  auto* resizable = static_cast<bool*>(PyLong_AsVoidPtr(found[1].ptr()));
  Held& held = held_storages()[resizable];
  storage_ = found[0];
  resizable_ = resizable;
  if (held.holds++ > 0) return;
  held.was_resizable = std::exchange(*resizable, false);
  held.attributes = attributes;
  held.overrides = found[2];
  if (PyDict_Update(attributes.ptr(), held.overrides.ptr()) != 0) throw nb::python_error();
}

StorageHold::~StorageHold() {
  if (resizable_ == nullptr) return;
  const auto found = held_storages().find(resizable_);
  Held& held = found->second;
  if (--held.holds > 0) return;
  *resizable_ = held.was_resizable;
  const nb::error_scope pending;
  PyObject* name = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(held.overrides.ptr(), &position, &name, nullptr) != 0;) {
    if (PyDict_DelItem(held.attributes.ptr(), name) != 0) PyErr_Clear();
  }
  held_storages().erase(found);
}

}  // namespace sennit::python
