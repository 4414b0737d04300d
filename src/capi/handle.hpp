// The bytes that name and describe a region. docs/wire.md gives the layout.
#pragma once

#include <algorithm>

#include "base/error.hpp"
#include "wire/address.hpp"

namespace sennit::capi {

struct Handle {
  static constexpr std::array<char, 7> expected_magic{'S', 'e', 'n', 'n', 'i', 't', 'R'};
  /// Also that of the control block of memory::SharedRegion.
  static constexpr std::uint8_t current_version = 2;
  static constexpr std::uint8_t mappable = 128;  ///< A flag beside those of memory::right.

  /// The start of an identity. It catches a handle that is given to the wrong peer; the key guards the
  /// region.
  using Owner = std::array<std::byte, 7>;
  static Owner owner_of(const wire::Identity& identity) { return load<Owner>(identity.bytes.data()); }

  static Handle read(Bytes bytes) {
    Handle handle{};
    copy_bytes(&handle, bytes.data(), std::min(bytes.size(), sizeof handle));
    const bool ours = handle.magic == expected_magic && bytes.size() > sizeof handle.magic;
    if (ours && handle.version != current_version) {
      fail(Errc::version,
           "this handle has format version {}, and this Sennit reads version {}. Run the same release at "
           "both ends.",
           handle.version, current_version);
    }
    if (!ours || bytes.size() != sizeof handle) {
      fail(Errc::invalid_argument,
           "these {} bytes are not a region's handle. Pass all {} of its bytes, unchanged.", bytes.size(),
           sizeof handle);
    }
    return handle;
  }

  std::array<char, 7> magic;
  std::uint8_t version;
  Owner owner;
  std::uint8_t flags;
  std::uint64_t key;
  std::uint64_t size;
};
static_assert(sizeof(Handle) == 32);

}  // namespace sennit::capi
