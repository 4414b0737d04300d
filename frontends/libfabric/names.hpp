#pragma once

#include <optional>
#include <vector>

#include "libfabric/abi.hpp"
#include "wire/address.hpp"

namespace sennit::provider {

/// Addresses as the program sees them in one addr_format: Sennit's own 56 bytes, or socket addresses, which
/// name endpoints that share the user's key.
class Names {
 public:
  explicit Names(std::uint32_t format) : format_(format) {}

  [[nodiscard]] bool are_socket_addresses() const {
    return format_ == FI_SOCKADDR || format_ == FI_SOCKADDR_IN || format_ == FI_SOCKADDR_IN6;
  }
  [[nodiscard]] bool can_hold(const Ip& ip) const { return format_ != FI_SOCKADDR_IN || ip.is_v4(); }

  bool operator==(const Names&) const = default;

  /// The source that leaves every choice to the endpoint.
  [[nodiscard]] wire::Address anywhere() const;
  /// The size of the name that starts there.
  [[nodiscard]] std::size_t size_of(const void* name) const;
  /// Tells the kind by the size; nothing for a null name. Throws if it is no address.
  static std::optional<wire::Address> read(const void* name, std::size_t size);
  /// Throws if the format cannot express the address.
  [[nodiscard]] std::vector<std::byte> write(const wire::Address& address) const;

  /// Copies as much as fits and sets `*size` to the whole size. False if that is more than fitted.
  static bool give(Bytes name, void* buffer, std::size_t* size);

 private:
  std::uint32_t format_;
};

}  // namespace sennit::provider
