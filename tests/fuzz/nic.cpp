// The ofi link over the strict provider. Two real ends agree, and then one says whatever it likes.
#include <unistd.h>

#include "end.hpp"
#include "os/socket.hpp"
#include "transport/ofi/format.hpp"
#include "transport/ofi/ofi_link.hpp"
#include "transport/ofi/strict/strict.hpp"

namespace sennit::fuzz {
namespace {

using namespace transport::ofi;

constexpr std::uint64_t key = 7;
constexpr std::size_t size = 80 * KiB;

Settings settings_for(Input& input) {
  setenv("FI_PROVIDER_PATH", SENNIT_RAIL_DOUBLE, 0);
  strict::with_state([&](strict::State& state) {
    state.violations.clear();  // Some are the peer's doing.
    state.nic_count = 2;
  });
  return {.rail = std::array{"strict-efa", "strict-efa-direct", "strict-cxi"}[input.number() % 3]};
}

class Scene {
 public:
  explicit Scene(const Settings& settings, bool leads)
      : liar_(transport::make_ofi_link, settings), victim_(transport::make_ofi_link, settings) {
    liar_.table.add(region_);
    victim_.table.add(own_region_);
    auto [ours, theirs] = socket_pair();
    socket_ = os::Descriptor::try_open([&, &ours = ours] { return dup(ours.get()); });
    liar_.link->adopt(
        {.socket = std::move(ours), .leader = leads, .peer_inventory = victim_.link->inventory()});
    victim_.link->adopt(
        {.socket = std::move(theirs), .leader = !leads, .peer_inventory = liar_.link->inventory()});
    for (int round = 0; round < 1000 && !open(); ++round) settle();
    require(open(), "the two ends did not agree");
  }

  [[nodiscard]] bool open() const { return liar_.channel != nullptr && victim_.channel != nullptr; }

  void settle() {
    for (int round = 0; round < 4; ++round) {
      liar_.settle();
      victim_.settle();
    }
  }

  void send_notice(Input& input) {
    const auto type = static_cast<wire::Type>(128 + input.number() % 9);
    const Blob body = type <= notice::leave   ? changed({bytes_of(Introduction{})}, input)
                      : type == notice::lease ? changed({bytes_of(Lease{key, 0, size, 3, 1, 1})}, input)
                                              : changed({bytes_of(key)}, input);
    if (std::byte* room = liar_.channel->reserve(body.size())) {
      copy_bytes(room, body.data(), body.size());
      liar_.channel->commit({static_cast<std::uint32_t>(body.size()), type}, false);
    }
  }

  /// The socket carries packets too, so this reaches their decoder.
  void send_record(Input& input) {
    Record record{.kind = static_cast<Record::Kind>(input.number() % 13)};
    Blob packet;
    if (record.kind == Record::Kind::packet) {
      const auto kind = static_cast<PacketHeader::Kind>(input.number() % 6);
      append(packet, bytes_of(PacketHeader{{}, kind, input.number(), input.number(), input.number()}));
      append(packet, input.take(input.number()));
      record.sent = packet.size();
    }
    Blob bytes = changed({bytes_of(record)}, input);
    append(bytes, packet);
    os::send_bytes(socket_.get(), bytes);
  }

  void pull(Input& input) {
    Blob ticket(wire::max_ticket);
    MutableBytes room = ticket;
    const iovec source{far_.data(), size};
    if (!liar_.channel->expose({{&source, 1}, size}, room)) return;
    victim_.channel->pull(transport::PullId{++pulls_}, changed({room}, input), {{&sink_, 1}, size});
  }

  void access(bool writes) {
    victim_.channel->access(transport::PullId{++pulls_},
                            {writes, {{&sink_, 1}, size}, {&block_, 1}, {}, 1, size});
  }

 private:
  Blob far_ = Blob(size);
  Blob near_ = Blob(size);
  const iovec sink_{near_.data(), size};
  const wire::Block block_{key, 0, size};
  memory::Region region_{key, far_.data(), size, 0, memory::right::read | memory::right::write};
  memory::Region own_region_{key, near_.data(), size, 0, memory::right::read};
  End liar_;
  End victim_;
  os::Descriptor socket_;
  std::uint64_t pulls_ = 0;
};

}  // namespace

void nic(Input input) {
  const Settings settings = settings_for(input);
  Scene scene(settings, input.number() % 2 == 0);
  for (int step = 0; step < 24 && !input.empty() && scene.open(); ++step) {
    const std::uint8_t action = input.number();
    if (action % 4 == 0) scene.send_notice(input);
    if (action % 4 == 1) scene.send_record(input);
    if (action % 4 == 2) scene.pull(input);
    if (action % 4 == 3) scene.access((action & 4) != 0);
    if (action < 128) scene.settle();
  }
  scene.settle();
}

}  // namespace sennit::fuzz
