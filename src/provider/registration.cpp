#include "provider/registration.hpp"

#include <algorithm>

#include "provider/endpoint.hpp"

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
  if ((flags & abi::mr_dmabuf) != 0)
    fail(Errc::unsupported, "a dmabuf cannot be registered. Register its address.");
  if (attributes.iov_count > 1)
    fail(Errc::invalid_argument, "a region has one segment, not {}", attributes.iov_count);
  const iovec segment = attributes.iov_count == 0 ? iovec{} : attributes.mr_iov[0];
  region_.key = domain.own_keys ? domain.next_key++ : attributes.requested_key;
  region_.memory = static_cast<std::byte*>(segment.iov_base);
  region_.size = segment.iov_len;
  region_.origin = domain.virtual_addresses ? reinterpret_cast<std::uintptr_t>(segment.iov_base) : 0;
  region_.rights = ((attributes.access & FI_REMOTE_READ) != 0 ? memory::right::read : 0) |
                   ((attributes.access & FI_REMOTE_WRITE) != 0 ? memory::right::write : 0);
  region_.owner = this;
  key = region_.key;
  mem_desc = &region_;
  if (region_.rights != 0 && !domain.regions.add(region_)) {
    fail(Errc::key_in_use,
         "the key {:#x} belongs to another open region. Choose another, or use FI_MR_PROV_KEY.", key);
  }
}

Registration::~Registration() {
  if (region_.rights == 0) return;
  domain_->regions.remove(region_);
  const std::lock_guard lock(domain_->mutex);
  for (Endpoint* endpoint : domain_->endpoints) endpoint->forget(region_);
}

int Registration::bind(::fid* other, std::uint64_t flags) {
  // Every region serves every endpoint of its domain.
  if (other->fclass == FI_CLASS_EP) return 0;
  if (other->fclass != FI_CLASS_CNTR || (flags & ~FI_REMOTE_WRITE) != 0 || counter_) return -FI_EINVAL;
  counter_.set(Counter::of(other));
  const std::lock_guard lock(domain_->mutex);
  for (Endpoint* endpoint : domain_->endpoints) endpoint->drive_from(*counter_.get());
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
