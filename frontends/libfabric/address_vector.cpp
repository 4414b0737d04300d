#include "libfabric/address_vector.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "libfabric/endpoint.hpp"
#include "os/socket.hpp"

namespace sennit::provider {
namespace {

int insert_names(fid_av* handle, const void* names, std::size_t count, fi_addr_t* indices,
                 std::uint64_t flags, void* context) {
  if (names == nullptr && count > 0) return -FI_EINVAL;
  AddressVector& vector = AddressVector::of(handle);
  const auto* next = static_cast<const std::byte*>(names);
  return boundary([&] {
    return vector.insert(count, indices, flags, context, [&](std::size_t /*i*/) {
      const std::size_t size = vector.domain->names.size_of(next);
      return Names::read(std::exchange(next, next + size), size).value();
    });
  });
}

/// The node that is `step` after the first: the next IP address, or the name with a higher number at its end.
std::vector<Ip> resolve_node(const std::string& first, std::size_t step) {
  if (auto ip = Ip::parse(first)) {
    for (auto octet = ip->octets.rbegin(); step > 0 && octet != ip->octets.rend(); ++octet, step >>= 8) {
      step += *octet;
      *octet = static_cast<std::uint8_t>(step);
    }
    return {*ip};
  }
  if (step == 0) return os::resolve(first);
  const std::size_t digits = first.find_last_not_of("0123456789") + 1;
  const auto number = parse_count(first.substr(digits));
  if (!number)
    fail(Errc::invalid_argument, "the host name '{}' does not end in a number to count from", first);
  return os::resolve(fmt::format("{}{:0{}}", first.substr(0, digits), *number + step, first.size() - digits));
}

int insert_range(fid_av* handle, const char* node, std::size_t nodes, const char* service,
                 std::size_t services, fi_addr_t* indices, std::uint64_t flags, void* context) {
  if (node == nullptr || service == nullptr) return -FI_EINVAL;
  AddressVector& vector = AddressVector::of(handle);
  return boundary([&] {
    return vector.insert(nodes * services, indices, flags, context, [&](std::size_t i) {
      std::vector<Ip> ips = resolve_node(node, i / services);
      std::erase_if(ips, [&](const Ip& ip) { return !vector.domain->names.can_hold(ip); });
      const std::size_t port = os::resolve_port(service) + i % services;
      if (ips.empty() || port > UINT16_MAX)
        fail(Errc::invalid_argument, "{}:{} is no address here", node, port);
      return wire::Address::keyed_at(std::move(ips), static_cast<std::uint16_t>(port));
    });
  });
}

const char* to_text(fid_av* handle, const void* name, char* buffer, std::size_t* size) {
  const int result = boundary([&] {
    const Names& names = AddressVector::of(handle).domain->names;
    const wire::Address address = Names::read(name, names.size_of(name)).value();
    const char* scheme = !names.are_socket_addresses() ? ""
                         : address.ips.front().is_v4() ? "fi_sockaddr_in://"
                                                       : "fi_sockaddr_in6://";
    const std::string text = scheme + address.text();
    explain(0, text.c_str(), buffer, *size);
    *size = text.size() + 1;
    return 0;
  });
  return result == 0 ? buffer : nullptr;
}

fi_ops_av vector_operations{
    .size = sizeof(fi_ops_av),
    .insert = insert_names,
    .insertsvc =
        [](fid_av* vector, const char* node, const char* service, fi_addr_t* index, std::uint64_t flags,
           void* context) { return insert_range(vector, node, 1, service, 1, index, flags, context); },
    .insertsym = insert_range,
    .remove =
        [](fid_av* vector, fi_addr_t* indices, std::size_t count, std::uint64_t flags) {
          return flags != 0 ? -FI_EBADFLAGS : boundary([&] {
            return AddressVector::of(vector).remove({indices, count});
          });
        },
    .lookup =
        [](fid_av* vector, fi_addr_t index, void* name, std::size_t* size) {
          return boundary([&] { return AddressVector::of(vector).look_up(index, name, size); });
        },
    .straddr = to_text,
    .av_set = unsupported,
};

}  // namespace

AddressVector::AddressVector(Domain& parent, fi_av_attr& attributes, void* context)
    : Object(FI_CLASS_AV, context), domain(parent) {
  if (attributes.name != nullptr || attributes.rx_ctx_bits != 0 || (attributes.flags & ~FI_SYMMETRIC) != 0) {
    fail(Errc::unsupported, "an address vector has no name, no receive contexts and no events");
  }
  if (attributes.type == FI_AV_UNSPEC) attributes.type = FI_AV_TABLE;
  ops = &vector_operations;
}

void AddressVector::attach(Endpoint& endpoint) {
  const std::lock_guard lock(mutex_);
  const runtime::Worker::Visit visit(endpoint.worker());
  for (fi_addr_t index = 0; index < addresses_.size(); ++index) {
    if (addresses_[index]) endpoint.add_peer(index, *addresses_[index]);
  }
  endpoints_.push_back(&endpoint);
}

void AddressVector::detach(Endpoint& endpoint) {
  const std::lock_guard lock(mutex_);
  std::erase(endpoints_, &endpoint);
}

template <typename Source>
int AddressVector::insert(std::size_t count, fi_addr_t* indices, std::uint64_t flags, void* context,
                          Source&& address) {
  if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0) return -FI_EBADFLAGS;
  int* errors = (flags & FI_SYNC_ERR) != 0 ? static_cast<int*>(context) : nullptr;
  const std::lock_guard lock(mutex_);
  std::vector<fi_addr_t> added;
  for (std::size_t i = 0; i < count; ++i) {
    const fi_addr_t index = vacant_.empty() ? addresses_.size() : *vacant_.begin();
    const int result = boundary([&] {
      wire::Address next = address(i);
      if (next.keyed && next.ips.front().is_any()) next.ips = {Ip::loopback4()};
      if (index == addresses_.size()) addresses_.emplace_back();
      addresses_[index] = std::move(next);
      vacant_.erase(index);
      added.push_back(index);
      return 0;
    });
    if (indices != nullptr) indices[i] = result == 0 ? index : FI_ADDR_NOTAVAIL;
    if (errors != nullptr) errors[i] = -result;
  }
  for (Endpoint* endpoint : endpoints_) {
    const runtime::Worker::Visit visit(endpoint->worker());
    for (const fi_addr_t index : added) endpoint->add_peer(index, *addresses_[index]);
  }
  return static_cast<int>(added.size());
}

int AddressVector::remove(std::span<const fi_addr_t> indices) {
  const std::lock_guard lock(mutex_);
  if (!std::ranges::all_of(indices,
                           [&](fi_addr_t index) { return index < addresses_.size() && addresses_[index]; })) {
    return -FI_EINVAL;
  }
  for (const fi_addr_t index : indices) {
    vacant_.insert(index);
    addresses_[index].reset();
  }
  for (Endpoint* endpoint : endpoints_) {
    const runtime::Worker::Visit visit(endpoint->worker());
    for (const fi_addr_t index : indices) endpoint->remove_peer(index);
  }
  return 0;
}

int AddressVector::look_up(fi_addr_t index, void* name, std::size_t* size) {
  const std::lock_guard lock(mutex_);
  if (index >= addresses_.size() || !addresses_[index]) return -FI_EINVAL;
  Names::give(domain->names.write(*addresses_[index]), name, size);
  return 0;
}

}  // namespace sennit::provider
