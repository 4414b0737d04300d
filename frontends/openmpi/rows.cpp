#include "openmpi/rows.hpp"

#include <sennit/sennit.h>

#include <algorithm>
#include <cstring>

#include "openmpi/data.hpp"

namespace sennit::openmpi {

std::optional<Rows> Rows::of(const Data& data) {
  const opal_datatype_t& type = data.type->super;
  if (data.size() == 0 || sennit_memory_of(data.start()) != SENNIT_HOST) return std::nullopt;
  if ((type.flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) != 0)
    return Rows(data.start(), type.size, type.ub - type.lb, data.size());
  if (data.count != 1 || type.opt_desc.used != 1) return std::nullopt;
  const ddt_elem_desc_t& rows = type.opt_desc.desc[0].elem;
  if (rows.count == 0 || rows.extent <= 0) return std::nullopt;
  const std::size_t width = type.size / rows.count;
  // The description has no class whose size could be checked, so it must fit the type's bounds.
  const bool fits =
      rows.disp == type.true_lb && width * rows.count == type.size &&
      rows.extent * (rows.count - 1) + static_cast<std::ptrdiff_t>(width) == type.true_ub - type.true_lb;
  return fits ? std::optional(Rows(data.start(), width, rows.extent, type.size)) : std::nullopt;
}

/// Calls `copy(place, offset, size)` for each part of a row.
template <typename Copy>
std::size_t Rows::walk(std::size_t size, Copy copy) {
  size = std::min(size, left_);
  left_ -= size;
  std::size_t done = 0;
  if (begun_ > 0) {
    done = std::min(size, width_ - begun_);
    copy(row_ + begun_, 0, done);
    if ((begun_ += done) < width_) return size;
    row_ += distance_;
  }
  const auto whole_rows = [&](auto width) {
    char* row = row_;
    const std::ptrdiff_t distance = distance_;
    std::size_t at = done;
    for (const std::size_t end = size; at + width <= end; at += width, row += distance) copy(row, at, width);
    row_ = row;
    done = at;
  };
  // A call for each of these would cost more than its copy.
  if (width_ == 4) {
    whole_rows(std::integral_constant<std::size_t, 4>());
  } else if (width_ == 8) {
    whole_rows(std::integral_constant<std::size_t, 8>());
  } else if (width_ == 16) {
    whole_rows(std::integral_constant<std::size_t, 16>());
  } else {
    whole_rows(width_);
  }
  begun_ = size - done;
  if (begun_ > 0) copy(row_, done, begun_);
  return size;
}

std::size_t Rows::pack(char* to, std::size_t room) {
  return walk(
      room, [to](const char* place, std::size_t at, std::size_t size) { std::memcpy(to + at, place, size); });
}

void Rows::unpack(const char* from, std::size_t size) {
  walk(size, [from](char* place, std::size_t at, std::size_t some) { std::memcpy(place, from + at, some); });
}

}  // namespace sennit::openmpi
