#include "memory/gpu/pull.hpp"

#include <bit>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

// Each running copy holds an event or a signal of the driver's.
constexpr std::size_t most_copies = 1024;
constexpr unsigned uses_between_retries = 256;

std::recursive_mutex pulls_mutex;
List<Pull> all_pulls;

[[noreturn]] void malformed() { fail(Errc::protocol, "the peer sent a malformed ticket for GPU memory"); }

template <typename Value>
Value take(Bytes& bytes) {
  if (bytes.size() < sizeof(Value)) malformed();
  const auto value = load<Value>(bytes.data());
  bytes = bytes.subspan(sizeof(Value));
  return value;
}

Detour checked(Detour detour) {
  if (detour == Detour::none || detour > last_detour) malformed();
  return detour;
}

os::Descriptor collect_for(const Grant& grant, const Collect& collect) {
  if (grant.method != Grant::Method::descriptor) return {};
  const int descriptor = collect(grant.loan);
  return os::Descriptor::try_open([&] { return descriptor; });
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_pulls() { return std::unique_lock(pulls_mutex); }

void settle_local_pulls() noexcept {
  const auto lock = lock_pulls();
  all_pulls.for_each([](Pull& pull) {
    if (pull.source() == this_process()) pull.wait();
  });
}

Importer::~Importer() {
  while (!by_age_.empty()) drop(by_age_.begin());
}

void Importer::forget(ProcessToken process) noexcept { drop_stale(process, {0, UINT64_MAX}); }

void Importer::discard(Bytes ticket, const Collect& collect) {
  for (std::size_t at = sizeof(TicketHeader); at + sizeof(Grant) <= ticket.size();) {
    const auto grant = load<Grant>(ticket.data() + at);
    collect_for(grant, collect);
    at += sizeof(Grant) + grant.spans * sizeof(Span);
  }
}

const Placement* Importer::map(ProcessToken process, const Grant& grant, int descriptor,
                               const Placement& reader) {
  const Key key{process, grant.extent.address, reader.context};
  auto found = by_key_.find(key);
  const bool known = found != by_key_.end() && found->second->extent == grant.extent;
  const bool asks = !known || (found->second->refusal && found->second->uses_to_retry == 0);
  if (asks && grant.method != Grant::Method::handle && descriptor < 0) return nullptr;
  if (!known) {
    drop_stale(process, grant.extent);
    if (by_age_.size() >= limit_) drop(by_age_.begin());
    std::list<Mapping> fresh{{key, grant.extent, {}, {}}};
    found = by_key_.emplace(key, fresh.begin()).first;
    by_age_.splice(by_age_.end(), fresh);
  }
  by_age_.splice(by_age_.end(), by_age_, found->second);
  Mapping& mapping = *found->second;
  if (asks) {
    mapping.refusal.reset();
    try {
      mapping.placement = descriptor < 0 ? reader.driver->map_handle(reader, grant.extent, grant.handle)
                                         : reader.driver->map_descriptor(reader, grant.extent, descriptor);
    } catch (const std::exception&) {
      // The drivers' error codes do not say whether a failure is temporary, so the mapping is retried later.
      note(mapping.refusal);
      mapping.uses_to_retry = mapping.refusals++ == 0 ? 1 : uses_between_retries;
    }
  }
  if (!mapping.refusal) return &mapping.placement;
  --mapping.uses_to_retry;
  throw Error(*mapping.refusal);
}

// Two allocations of one process never overlap, so whatever overlaps this one has been freed.
void Importer::drop_stale(ProcessToken process, const Extent& extent) noexcept {
  for (auto next = by_age_.begin(); next != by_age_.end();) {
    const auto mapping = next++;
    const Extent& old = mapping->extent;
    const bool overlaps =
        old.address < extent.address + extent.size && extent.address < old.address + old.size;
    if (std::get<ProcessToken>(mapping->key) == process && overlaps && old != extent) drop(mapping);
  }
}

void Importer::drop(Position mapping) noexcept {
  if (!mapping->refusal) {
    // Unmapping is rare and slow anyway, so it waits for all pulls, not only those of this mapping.
    const auto lock = lock_pulls();
    all_pulls.for_each([this](Pull& pull) {
      if (&pull.importer_ == this) pull.wait();
    });
    mapping->placement.driver->unmap(mapping->placement);
  }
  by_key_.erase(mapping->key);
  by_age_.erase(mapping);
}

Pull::Pull(Queues& queues, Importer& importer, const Buffer& into)
    : queues_(queues), importer_(importer), pieces_(into) {
  const auto lock = lock_pulls();
  all_pulls.push_back(*this);
}

Pull::~Pull() {
  const auto lock = lock_pulls();
  wait();
  unlink();
}

bool Pull::idle() noexcept {
  const auto lock = lock_pulls();
  return copies_.finished(failure_);
}

void Pull::wait() noexcept {
  const auto lock = lock_pulls();
  copies_.wait(failure_);
}

Pull::Need Pull::follow(Bytes ticket, const Collect& collect) noexcept try {
  const auto lock = lock_pulls();
  const auto header = take<TicketHeader>(ticket);
  if (header.version != ticket_version) throw Error(Errc::version, describe(Errc::version));
  source_ = header.process;
  if (ticket.empty()) return stage(checked(header.detour));
  Need need = Need::ticket;
  while (!ticket.empty()) {
    const auto grant = take<Grant>(ticket);
    const Extent& extent = grant.extent;
    const os::Descriptor descriptor = collect_for(grant, collect);
    if (grant.spans == 0 || grant.method > Grant::Method::descriptor || extent.size > ~extent.address)
      malformed();
    for (unsigned i = 0; i < grant.spans; ++i) {
      const auto span = take<Span>(ticket);
      if (span.size == 0 || span.offset > extent.size || span.size > extent.size - span.offset) malformed();
      if (need == Need::ticket && !failure_) need = copy(grant, descriptor.get(), span);
    }
  }
  return failure_ || pieces_.left() == 0 ? Need::nothing : need;
} catch (const std::exception&) {
  note(failure_);
  return Need::nothing;
}

Pull::Need Pull::copy(const Grant& grant, int descriptor, Span span) try {
  const bool local = source_ == this_process();
  while (span.size > 0 && pieces_.left() > 0) {
    const Piece to = pieces_.peek(span.size);
    if (to.placement == nullptr) return stage(Detour::host_memory);
    if (to.placement->kind != grant.kind) return stage(Detour::other_vendor);
    if (!local && grant.method == Grant::Method::local) return stage(checked(grant.detour));
    Placement ours;
    Side from{std::bit_cast<std::byte*>(grant.extent.address + span.offset), &ours};
    try {
      if (local) {
        if (!locate(from.address, ours) || ours.kind != grant.kind || !ours.holds(from.address, to.size)) {
          fail_as_freed();
        }
        ours.driver->reach(*to.placement, ours);
      } else {
        from.placement = importer_.map(source_, grant, descriptor, *to.placement);
        if (from.placement == nullptr) {
          return grant.method == Grant::Method::on_request ? Need::descriptors
                                                           : stage(Detour::not_exportable);
        }
        from.address = from.placement->base + span.offset;
      }
    } catch (const Error& error) {
      detail_ = error.what();
      return stage(Detour::not_reachable);
    }
    if (copies_.count() >= most_copies) wait();
    // ROCm refuses a copy onto itself.
    if (to.address != from.address) copies_.start(queues_, to, from, to.size);
    pieces_.skip(to.size);
    span = {span.offset + to.size, span.size - to.size};
  }
  return Need::ticket;
} catch (const std::exception&) {
  // Not rethrown, so that the descriptors in the rest of the ticket are still collected and closed.
  note(failure_);
  return Need::nothing;
}

}  // namespace sennit::memory
