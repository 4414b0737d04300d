#pragma once

#include <nanobind/nanobind.h>

namespace sennit::python {

/// Keeps the memory of a PyTorch tensor where it is. A reference does not: PyTorch frees or replaces the
/// memory of a living tensor to resize it or to share it with another process. Under a hold, both raise.
///
/// It needs the GIL, which alone makes taking and dropping a hold atomic.
class StorageHold {
 public:
  StorageHold() = default;
  StorageHold(const StorageHold&) = delete;
  StorageHold& operator=(const StorageHold&) = delete;
  ~StorageHold();

  /// Does nothing for what is not a tensor. Raises for a tensor with no memory behind it.
  void take(nanobind::handle array);

 private:
  nanobind::object storage_;
  bool* resizable_ = nullptr;
};

}  // namespace sennit::python
