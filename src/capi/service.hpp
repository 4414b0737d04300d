// What native endpoints tell each other about regions. docs/api.md gives the layouts.
#pragma once

#include <algorithm>

#include "base/error.hpp"
#include "wire/address.hpp"

namespace sennit::native {

/// Of the handle, the two messages and the page that follows a mapped region.
constexpr std::uint8_t service_version = 1;

struct Handle {
  static constexpr std::array<char, 7> expected_magic{'S', 'e', 'n', 'n', 'i', 't', 'R'};

  std::array<char, 7> magic;
  std::uint8_t version;
  wire::Identity owner;
  std::uint64_t key;
};
static_assert(sizeof(Handle) == 32);

inline Handle read_handle(Bytes bytes) {
  Handle handle{};
  copy_bytes(&handle, bytes.data(), std::min(bytes.size(), sizeof handle));
  const bool ours = handle.magic == Handle::expected_magic && bytes.size() > sizeof handle.magic;
  if (ours && handle.version != service_version) {
    fail(Errc::version,
         "this handle has format version {}, and this Sennit reads version {}. Run the same release at both "
         "ends.",
         handle.version, service_version);
  }
  if (!ours || bytes.size() != sizeof handle) {
    fail(Errc::invalid_argument,
         "these {} bytes are not a region's handle. Pass all {} of its bytes, unchanged.", bytes.size(),
         sizeof handle);
  }
  return handle;
}

/// Sent in the service space with this tag.
constexpr std::uint64_t query_tag = 0;

struct Query {
  std::uint8_t version;
  std::uint8_t wants_memory;
  std::array<std::uint8_t, 6> unused;
  std::uint64_t answer_tag;
  std::uint64_t key;
};
static_assert(sizeof(Query) == 24);

struct Answer {
  std::uint8_t error;  ///< An Errc.
  std::uint8_t rights;
  std::uint8_t lent;  ///< `descriptor` is the number by which to collect the region's memory from the link.
  std::uint8_t unused;
  std::uint32_t descriptor;
  std::uint64_t size;
};
static_assert(sizeof(Answer) == 16);

}  // namespace sennit::native
