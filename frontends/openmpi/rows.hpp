// The commonest strided data, as in a halo: equal blocks at equal distances.
#pragma once

#include <cstddef>
#include <optional>

namespace sennit::openmpi {

struct Data;

/// Packs or unpacks them from the first on, in pieces of any size.
class Rows {
 public:
  /// Empty unless the data is of that kind, and in host memory.
  static std::optional<Rows> of(const Data& data);

  /// These two stop at the data's end, and the first returns how many bytes it moved.
  std::size_t pack(char* to, std::size_t room);
  void unpack(const char* from, std::size_t size);

 private:
  Rows(char* first, std::size_t width, std::ptrdiff_t distance, std::size_t size)
      : row_(first), width_(width), distance_(distance), left_(size) {}
  template <typename Copy>
  std::size_t walk(std::size_t size, Copy copy);

  char* row_;
  std::size_t width_;
  std::ptrdiff_t distance_;
  std::size_t left_;
  std::size_t begun_ = 0;  ///< How much of this row has moved.
};

}  // namespace sennit::openmpi
