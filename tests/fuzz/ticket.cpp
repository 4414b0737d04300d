// Tickets and layouts of GPU memory. The driver's memory is the heap, so the sanitizer sees every copy.
#include "input.hpp"
#include "memory/gpu/driver.hpp"
#include "memory/gpu/pull.hpp"

namespace sennit::fuzz {
namespace {

using namespace memory;

class HeapQueue final : public CopyQueue {
  CopyId start(std::span<const Move> moves) override {
    for (const Move& move : moves) std::memcpy(move.to, move.from, move.size);
    return {};
  }
  bool finished(CopyId /*copies*/) override { return true; }
};

Placement placed(Placement placement, Blob& bytes) {
  placement.base = bytes.data();
  placement.size = bytes.size();
  return placement;
}

class HeapMapping final : public Mapping {
 public:
  HeapMapping(const Placement& reader, std::size_t size) : reader_(reader), bytes_(size) {}
  void add(const SharedExtent& /*extent*/, int /*descriptor*/) override {}
  Placement finish() override { return placed(reader_, bytes_); }

 private:
  Placement reader_;
  Blob bytes_;
};

[[noreturn]] void not_for_a_sink() {
  require(false, "a sink made a call that it has no use for");
  std::abort();
}

class HeapDriver final : public Driver {
  std::unique_ptr<CopyQueue> open_queue(const Route& /*route*/) override {
    return std::make_unique<HeapQueue>();
  }
  std::unique_ptr<Mapping> open_mapping(const Placement& reader, const LayoutHeader& layout, bool) override {
    if (layout.whole.size > MiB) fail(Errc::device, "there is no such memory");
    return std::make_unique<HeapMapping>(reader, layout.whole.size);
  }
  void reach(const Placement&, const Placement&, std::span<const Extent>) override {}
  bool unchanged(const Placement&, const Extent&, bool) noexcept override { return true; }
  bool locate(const void*, Placement&) noexcept override { return false; }
  std::optional<Pinned> pinned(const void*) noexcept override { return std::nullopt; }

  int device_count() override { not_for_a_sink(); }
  Placement allocate(int, std::size_t) override { not_for_a_sink(); }
  void release(const Placement&) noexcept override { not_for_a_sink(); }
  std::byte* pin(MutableBytes, void*) override { not_for_a_sink(); }
  void unpin(MutableBytes, void*) noexcept override { not_for_a_sink(); }
  ExportedExtent export_extent(const Placement&, const Extent&) override { not_for_a_sink(); }
  Dmabuf export_dmabuf(const Placement&, const std::byte*, std::size_t) override { not_for_a_sink(); }
  PciAddress pci_address(const Placement&) override { not_for_a_sink(); }
  void prepare_for_nic(const Placement&) override { not_for_a_sink(); }
  void flush_nic_writes(const Placement&) override { not_for_a_sink(); }
  std::unique_ptr<StreamMark> mark_stream(const Placement&, std::uintptr_t) override { not_for_a_sink(); }
};

}  // namespace

void ticket(Input input) {
  HeapDriver driver;
  Blob bytes(3000);
  const Placement placement = placed({.kind = Kind::cuda, .driver = &driver, .context = &driver}, bytes);
  Puller puller(4);
  Importer importer(puller.batches);
  Places places(puller.sources);
  places.hold(std::make_shared<Allocation>(placement, std::vector{Extent{bytes.data(), bytes.size()}}));
  const iovec segment{bytes.data(), bytes.size()};
  Pull pull(puller, importer, {{&segment, 1}, bytes.size(), &placement}, places);

  const LayoutHeader layout{.share = ShareId{1}, .whole = {4096, 2000}, .extents = 1};
  const SharedExtent extent{.size = 2000};
  const Grant grant{.share = layout.share, .spans = 1, .kind = Kind::cuda};
  const Span span{4100, 500};
  while (!input.empty() && !pull.failure()) {
    const std::uint8_t action = input.number() % 8;
    if (action == 0) importer.drop(ShareId{input.number()});
    if (importer.next()) {
      importer.take(changed({bytes_of(layout), bytes_of(extent)}, input), [](std::uint32_t) { return -1; });
      continue;
    }
    const TicketHeader header{.has_layout = static_cast<std::uint8_t>(action % 2)};
    pull.follow(header.has_layout != 0 ? changed({bytes_of(header), bytes_of(layout), bytes_of(extent),
                                                  bytes_of(grant), bytes_of(span)},
                                                 input)
                                       : changed({bytes_of(header), bytes_of(grant), bytes_of(span)}, input),
                [] { return true; });
  }
}

}  // namespace sennit::fuzz
