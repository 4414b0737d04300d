#include "libfabric/registration.hpp"

#include <algorithm>

#include "libfabric/endpoint.hpp"

namespace sennit::provider {
namespace {

int register_attributes(fid* domain, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** region) {
  if (attributes == nullptr || region == nullptr || domain->fclass != FI_CLASS_DOMAIN) return -FI_EINVAL;
  return open_object<Registration>(region, Domain::of(domain), *attributes, flags);
}

int register_segments(fid* domain, const iovec* segments, std::size_t count, std::uint64_t access,
                      std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** region,
                      void* context) {
  const fi_mr_attr attributes{segments, count, access, offset, key, context};
  return register_attributes(domain, &attributes, flags, region);
}

iovec segment_of(const fi_mr_attr& attributes, std::uint64_t flags) {
  if (attributes.iov_count > 1)
    fail(Errc::invalid_argument, "a region has one segment, not {}", attributes.iov_count);
  if (attributes.iov_count == 0) return {};
  if ((flags & abi::mr_dmabuf) == 0) return attributes.mr_iov[0];
  // Every path starts from the address, and the NIC link exports a dmabuf of its own.
  const auto& dmabuf = *reinterpret_cast<const abi::Dmabuf*>(attributes.mr_iov);
  if (dmabuf.base == nullptr)
    fail(Errc::unsupported, "a dmabuf with no address cannot be registered. Set base_addr.");
  return {dmabuf.base + dmabuf.offset, dmabuf.size};
}

memory::Kind claimed_kind(const fi_mr_attr& attributes, std::uint64_t flags) {
  if (attributes.iface == FI_HMEM_SYSTEM || (flags & FI_HMEM_HOST_ALLOC) != 0) return memory::Kind::host;
  if (attributes.iface == FI_HMEM_CUDA) return memory::Kind::cuda;
  if (attributes.iface == FI_HMEM_ROCR) return memory::Kind::rocm;
  fail(Errc::unsupported, "of the kinds of device memory, only FI_HMEM_CUDA and FI_HMEM_ROCR are supported");
}

}  // namespace

fi_ops_mr Registration::operations_of_domain{
    .size = sizeof(fi_ops_mr),
    .reg =
        [](::fid* domain, const void* buffer, std::size_t size, std::uint64_t access, std::uint64_t offset,
           std::uint64_t key, std::uint64_t flags, fid_mr** region, void* context) {
          const iovec segment{const_cast<void*>(buffer), size};
          return register_segments(domain, &segment, 1, access, offset, key, flags, region, context);
        },
    .regv = register_segments,
    .regattr = register_attributes,
};

Registration::Registration(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags)
    : Object(FI_CLASS_MR, attributes.context), domain_(domain) {
  if ((flags & abi::mr_dmabuf) != 0 && !domain.device_memory) {
    fail(Errc::unsupported, "a dmabuf cannot be registered here. Ask for FI_HMEM.");
  }
  const iovec segment = segment_of(attributes, flags);
  if (domain.device_memory) {
    region_.placement =
        memory::place_region(segment.iov_base, segment.iov_len, claimed_kind(attributes, flags));
  }
  mem_desc = &region_.placement;
  if (domain.all_memory && region_.placement.kind == memory::Kind::host) {
    key = domain.all_memory->key;
    return;
  }
  region_.key = domain.own_keys ? domain.next_key++ : attributes.requested_key;
  region_.memory = static_cast<std::byte*>(segment.iov_base);
  region_.size = segment.iov_len;
  region_.origin = domain.virtual_addresses ? reinterpret_cast<std::uintptr_t>(segment.iov_base) : 0;
  region_.rights = ((attributes.access & FI_REMOTE_READ) != 0 ? memory::right::read : 0) |
                   ((attributes.access & FI_REMOTE_WRITE) != 0 ? memory::right::write : 0);
  region_.owner = this;
  key = region_.key;
  if (!domain.regions.add(region_)) {
    fail(Errc::key_in_use,
         "the key {:#x} belongs to another open region. Choose another, or use FI_MR_PROV_KEY.", key);
  }
  if (region_.placement.driver == nullptr) return;
  try {
    const std::lock_guard lock(domain.mutex);
    domain.device_regions.insert(&region_);
    for (Endpoint* endpoint : domain.endpoints) endpoint->open(region_);
  } catch (...) {
    withdraw();
    throw;
  }
}

Registration::~Registration() { withdraw(); }

void Registration::withdraw() {
  if (!domain_->regions.remove(region_) && region_.placement.driver == nullptr) return;
  const std::lock_guard lock(domain_->mutex);
  domain_->device_regions.erase(&region_);
  for (Endpoint* endpoint : domain_->endpoints) endpoint->forget(region_);
}

int Registration::bind(::fid* other, std::uint64_t flags) {
  // Every region serves every endpoint of its domain.
  if (other->fclass == FI_CLASS_EP) return 0;
  if (other->fclass != FI_CLASS_CNTR || (flags & ~FI_REMOTE_WRITE) != 0 || counter_) return -FI_EINVAL;
  counter_.set(Counter::of(other));
  const std::lock_guard lock(domain_->mutex);
  domain_->regions.watch(region_);
  for (Endpoint* endpoint : domain_->endpoints) {
    endpoint->recall(region_);
    endpoint->drive_from(*counter_.get());
  }
  auto& counters = domain_->region_counters;
  if (std::ranges::count(counters, counter_.get()) == 0) counters.push_back(counter_.get());
  counted_.store(counter_.get(), std::memory_order_release);
  return 0;
}

int Registration::control(int command,
                          void* /*argument*/) {  // NOLINT(readability-convert-member-functions-to-static)
  return command == FI_ENABLE || command == FI_REFRESH ? 0 : -FI_ENOSYS;
}

}  // namespace sennit::provider
