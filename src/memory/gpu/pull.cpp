#include "memory/gpu/pull.hpp"

#include <algorithm>
#include <bit>

#include "memory/gpu/driver.hpp"

namespace sennit::memory {
namespace {

Detour checked(Detour detour) {
  if (detour == Detour::none || detour > last_detour) fail_as_malformed();
  return detour;
}

Bytes take_bytes(Bytes& bytes, std::size_t size) {
  if (size > bytes.size()) fail_as_malformed();
  return std::exchange(bytes, bytes.subspan(size)).first(size);
}

void make_partners(Allocation& to, Allocation& from) {
  const auto knows = [](const Allocation& one, const Allocation& other) {
    return std::ranges::count(one.partners, other.placement.context) > 0;
  };
  if (to.placement.context == from.placement.context || (knows(to, from) && knows(from, to))) return;
  to.placement.driver->reach(to.placement, from.placement, from.extents);
  if (!knows(to, from)) to.partners.push_back(from.placement.context);
  if (!knows(from, to)) from.partners.push_back(to.placement.context);
}

}  // namespace

Pull::~Pull() {
  if (!idle()) batches_.wait();
}

bool Pull::idle() noexcept {
  if (joined_.empty()) return true;
  const auto lock = lock_pulls();
  if (!joined_.back()->ended) return false;
  for (const std::shared_ptr<Batch>& batch : joined_) {
    if (!failure_ && batch->failure) failure_ = batch->failure;
  }
  joined_.clear();
  return true;
}

Pull::Need Pull::follow(Bytes ticket, const std::function<bool()>& valid) noexcept try {
  const auto header = take_from<TicketHeader>(ticket);
  if (header.version != ticket_version) throw Error(Errc::version, describe(Errc::version));
  if (!importer_.process) importer_.process = header.process;
  more_ = header.more != 0;
  if (header.has_layout != 0) {
    const Bytes layout = take_bytes(ticket, sizeof(LayoutHeader) + sizeof(SharedExtent));
    Bytes grants = ticket;
    const Kind kind = take_from<Grant>(grants).kind;
    const Allocation* to = pieces_.left() > 0 ? pieces_.peek(1).allocation : nullptr;
    if (!local() && to != nullptr && to->placement.kind == kind && valid())
      importer_.offer(layout, to->placement);
  }
  const auto lock = lock_pulls();
  if (!valid()) return Need::restart;
  if (ticket.empty()) return stage(checked(header.detour));
  while (!ticket.empty() && pieces_.left() > 0) {
    const auto grant = take_from<Grant>(ticket);
    if (grant.spans == 0) fail_as_malformed();
    const Need need = copy(grant, take_bytes(ticket, grant.spans * sizeof(Span)));
    if (need != Need::ticket) return need;
  }
  return pieces_.left() == 0 ? Need::nothing : Need::ticket;
} catch (const std::exception&) {
  note(failure_);
  return Need::nothing;
}

Pull::Need Pull::copy(const Grant& grant, Bytes spans) {
  const bool in_place = local();
  Run run;
  while (!spans.empty() && pieces_.left() > 0) {
    if (run.moves != nullptr && copy_whole_spans(run, spans)) continue;
    auto span = take_from<Span>(spans);
    if (span.size == 0) fail_as_malformed();
    while (span.size > 0 && pieces_.left() > 0) {
      const Piece to = pieces_.peek(span.size);
      if (to.allocation != run.to || run.moves == nullptr ||
          (in_place && span.address - run.granted.address >= run.granted.size)) {
        if (const Need need = begin(run, grant, to.allocation, span.address); need != Need::ticket)
          return need;
      }
      const std::uint64_t offset = span.address - run.granted.address;
      if (offset >= run.granted.size || (!in_place && span.size > run.granted.size - offset))
        fail_as_malformed();
      const Move move{to.address + run.to->shift, run.from->base + offset + run.from->shift,
                      std::min<std::size_t>(to.size, run.granted.size - offset)};
      // ROCm refuses a copy onto itself.
      if (move.to != move.from) run.moves->push_back(move);
      pieces_.skip(move.size);
      span = {span.address + move.size, span.size - move.size};
      ++run.batch->moves;
      run.batch->bytes += move.size;
      if (run.batch->moves >= Batch::most_moves || run.batch->bytes >= Batch::most_bytes) {
        batches_.start();
        run.moves = nullptr;
      }
    }
  }
  return Need::ticket;
}

/// The usual case by itself: spans that each go in one piece, within one run and one batch. False if none
/// does.
bool Pull::copy_whole_spans(const Run& run, Bytes& spans) {
  const Span granted = run.granted;
  const std::byte* from = run.from->base + run.from->shift;
  const std::size_t count = std::min(spans.size() / sizeof(Span), Batch::most_moves - 1 - run.batch->moves);
  const std::size_t room = Batch::most_bytes - run.batch->bytes;
  std::size_t done = 0;
  std::size_t bytes = 0;
  for (; done < count && pieces_.left() > 0; ++done) {
    const auto span = load<Span>(spans.data() + done * sizeof(Span));
    const std::uint64_t offset = span.address - granted.address;
    if (offset >= granted.size || span.size - 1 >= granted.size - offset || span.size >= room - bytes) break;
    const Piece to = pieces_.peek(span.size);
    if (to.allocation != run.to || to.size != span.size || to.address == from + offset) break;
    run.moves->push_back({to.address + run.to->shift, from + offset, span.size});
    pieces_.skip(span.size);
    bytes += span.size;
  }
  spans = spans.subspan(done * sizeof(Span));
  run.batch->moves += done;
  run.batch->bytes += bytes;
  return done > 0;
}

Pull::Need Pull::begin(Run& run, const Grant& grant, Allocation* to, std::uint64_t address) {
  if (to == nullptr) return stage(Detour::host_memory);
  const bool to_host = to->placement.origin == Origin::pinned;
  if (to->placement.kind != grant.kind) return stage(to_host ? Detour::host_memory : Detour::other_vendor);
  const bool in_place = local();
  if (!in_place && grant.share == ShareId::none) return stage(checked(grant.detour));
  if (!in_place) {
    Import& import = importer_.use(grant.share, to->placement);
    if (import.refusal != Detour::none) return stage(import.refusal, import.detail);
    wanted_ = {grant.share, to->placement.context};
    if (!import.mapped) return Need::mapping;
    run.from = &*import.mapped;
    run.granted = import.layout.whole;
  }
  try {
    if (in_place) {
      run.from = sources_.find(std::bit_cast<const std::byte*>(address));
      if (run.from == nullptr || run.from->placement.kind != grant.kind) fail_as_freed();
      if (to_host && run.from->placement.origin == Origin::pinned) return stage(Detour::host_memory);
      run.granted = {reinterpret_cast<std::uintptr_t>(run.from->base), run.from->size};
    }
    make_partners(*to, *run.from);
  } catch (const Error& error) {
    return stage(Detour::not_reachable, error.what());
  }
  const std::shared_ptr<Batch>& batch = batches_.open(in_place);
  if (joined_.empty() || joined_.back() != batch) joined_.push_back(batch);
  run.to = to;
  run.batch = batch.get();
  run.moves = &batch->copies.on({&to->placement, &run.from->placement});
  return Need::ticket;
}

Pull::Need Pull::stage(Detour detour, const std::string& detail) {
  detour_ = detour;
  detail_ = detail;
  return Need::staging;
}

}  // namespace sennit::memory
