// Regions of this process: of one buffer, or of all the tensors of a dict or list.
#pragma once

#include "requests.hpp"

namespace sennit::python {

/// The regions are declared last, so they close before their memory goes.
struct PyRegion {
  Owner owner;
  std::shared_ptr<View> view;  ///< Null once a registered region is closed.
  nb::object tensors;          ///< An open region of several has its sennit._models.LocalTensors here.
  bool several = false;
  bool read_only = false;
  bool closed = false;
  nb::bytes handle;
  std::vector<std::shared_ptr<Region>> regions;
};

std::shared_ptr<View> source_of(nb::handle object, Layout* layout = nullptr);
std::shared_ptr<View> sink_of(nb::handle object,
                              const char* remedy = "Pass a bytearray or a writable array.");

/// The LocalTensors of a dict, a list or a region of one. Null for anything else.
nb::object tensors_of(nb::handle object);
/// What keeps all of their memory alive.
std::shared_ptr<View> view_of_tensors(nb::handle tensors);

PyRegion register_region(const Owner& owner, nb::handle buffer, bool read_only);
PyRegion allocate_region(const Owner& owner, nb::handle nbytes, nb::handle device, bool read_only);

void define_region(nb::module_& module);

}  // namespace sennit::python
