#include "libfabric/domain.hpp"

#include "libfabric/address_vector.hpp"
#include "libfabric/counter.hpp"
#include "libfabric/endpoint.hpp"
#include "libfabric/event_queue.hpp"
#include "libfabric/open_mpi.hpp"
#include "libfabric/registration.hpp"

namespace sennit::provider {
namespace {

int try_wait(::fid& object) {
  switch (object.fclass) {
    case FI_CLASS_CQ:
      return CompletionQueue::of(&object).try_wait();
    case FI_CLASS_CNTR:
      return Counter::of(&object).try_wait();
    case FI_CLASS_EQ:
      return EventQueue::of(&object).try_wait();
    default:
      return -FI_EINVAL;
  }
}

fi_ops_fabric fabric_operations{
    .size = sizeof(fi_ops_fabric),
    .domain =
        [](fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
          if (info == nullptr || info->domain_attr == nullptr) return -FI_EINVAL;
          return open_object<Domain>(domain, Fabric::of(fabric), *info, context);
        },
    .passive_ep = unsupported,
    .eq_open =
        [](fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** queue, void* context) {
          return attributes == nullptr
                     ? -FI_EINVAL
                     : open_object<EventQueue>(queue, Fabric::of(fabric), *attributes, context);
        },
    .wait_open = unsupported,
    .trywait =
        [](fid_fabric* /*fabric*/, fid** objects, int count) {
          return boundary([&] {
            int result = 0;
            for (int i = 0; i < count && result == 0; ++i) result = try_wait(*objects[i]);
            return result;
          });
        },
    .domain2 = unsupported,
};

/// Opens an object whose attributes may be left out.
template <typename Made, typename Attributes, typename Handle>
int open_in(fid_domain* domain, Attributes* attributes, Handle** handle, void* context) {
  Attributes defaults{};
  return open_object<Made>(handle, Domain::of(domain), attributes == nullptr ? defaults : *attributes,
                           context);
}

fi_ops_domain domain_operations{
    .size = sizeof(fi_ops_domain),
    .av_open = open_in<AddressVector>,
    .cq_open = open_in<CompletionQueue>,
    .endpoint = open_in<Endpoint>,
    .scalable_ep = unsupported,
    .cntr_open = open_in<Counter>,
    .poll_open = unsupported,
    .stx_ctx = unsupported,
    .srx_ctx = unsupported,
    .query_atomic = query_atomic,
    .query_collective = unsupported,
    .endpoint2 = unsupported,
};

bool has_mode(const fi_info& info, int bit) {
  return info.domain_attr->mr_mode == abi::mr_basic || (info.domain_attr->mr_mode & bit) != 0;
}

std::uint64_t random_key() {
  std::array<std::byte, sizeof(std::uint64_t)> bytes{};
  wire::fill_random(bytes);
  return load<std::uint64_t>(bytes.data()) >> 2;
}

}  // namespace

Fabric::Fabric(void* context) : Object(FI_CLASS_FABRIC, context) { ops = &fabric_operations; }

Domain::Domain(Fabric& parent, const fi_info& info, void* context)
    : Object(FI_CLASS_DOMAIN, context),
      fabric(parent),
      names(info.addr_format),
      threading(info.domain_attr->threading),
      automatic_progress(info.domain_attr->data_progress == FI_PROGRESS_AUTO),
      mr_mode(info.domain_attr->mr_mode),
      virtual_addresses(has_mode(info, FI_MR_VIRT_ADDR)),
      own_keys(has_mode(info, FI_MR_PROV_KEY)),
      device_memory((info.caps & FI_HMEM) != 0),
      next_key(random_key()) {
  ops = &domain_operations;
  mr = &Registration::operations_of_domain;
  if (virtual_addresses && own_keys && recognise_open_mpi(info) != OpenMpi::no) {
    all_memory = {
        .key = next_key++, .size = UINTPTR_MAX, .rights = memory::right::read | memory::right::write};
    regions.add(*all_memory);
  }
}

/// Every control call ends before it returns, so a bound event queue never gets an event.
int Domain::bind(::fid* other,
                 std::uint64_t flags) {  // NOLINT(readability-convert-member-functions-to-static)
  return other->fclass != FI_CLASS_EQ ? -FI_EINVAL : flags != 0 ? -FI_ENOSYS : 0;
}

}  // namespace sennit::provider
