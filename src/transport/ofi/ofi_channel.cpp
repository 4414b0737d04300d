#include "transport/ofi/ofi_channel.hpp"

#include <algorithm>
#include <cstring>

#include "base/log.hpp"
#include "base/text.hpp"
#include "os/socket.hpp"

namespace sennit::transport::ofi {
namespace {

using namespace std::chrono_literals;

/// Up to here a copy costs less than two registrations and the round trips of a pull.
constexpr std::size_t eager_limit = 64 * KiB;
/// The socket's end can overtake the last packets, so an ending channel waits this long after each for more.
constexpr auto grace = 150ms;
/// How long packets may stay unconfirmed before the peer is asked about them over the socket.
constexpr auto longest_silence = 1000ms;
/// A peer that was stopped may answer before it has seen what reached it meanwhile, so one answer is too few.
constexpr int stalled_answers_needed = 4;
/// Where packets can take another way, a mistake costs little, so those answers are asked for sooner.
constexpr auto silence_before_detour = 300ms;
constexpr int records_per_poll = 64;

template <std::size_t size>
std::string_view text_of(const std::array<char, size>& text) {
  return {text.data(), strnlen(text.data(), size)};
}

/// Throws, saying why, unless `ours` can talk to what the bytes describe.
Inventory read_inventory(Bytes bytes, const Inventory& ours) {
  Inventory inventory{.version = 0};
  copy_bytes(&inventory, bytes.data(), std::min(bytes.size(), sizeof inventory));
  if (inventory.version != Inventory::current_version) {
    fail(Errc::version, "the two ends have versions {} and {} of the ofi link", ours.version,
         inventory.version);
  }
  const auto sound = [](const Inventory::Rail& rail) {
    return rail.address.size <= rail.address.bytes.size() &&
           rail.packet_size >= wire::guaranteed_body + packet_overhead;
  };
  if (inventory.rail_count == 0 || inventory.rail_count > max_rails || bytes.size() != inventory.size() ||
      !std::ranges::all_of(std::span(inventory.rails).first(inventory.rail_count), sound)) {
    fail(Errc::protocol, "a description of NICs is malformed");
  }
  if (inventory.family != ours.family) {
    fail(Errc::unreachable, "one end has {} and the other {}", text_of(ours.family),
         text_of(inventory.family));
  }
  if (inventory.endpoint_type != ours.endpoint_type || inventory.protocol != ours.protocol ||
      inventory.address_format != ours.address_format) {
    fail(Errc::unreachable, "the two ends' {} providers differ in protocol or kind of address",
         text_of(ours.family));
  }
  return inventory;
}

/// The rails for packets: the nearest at each end that share a network, or else simply the nearest.
std::pair<std::size_t, std::size_t> packet_rails(const Inventory& leader, const Inventory& follower) {
  for (std::size_t first = 0; first < leader.rail_count; ++first) {
    for (std::size_t second = 0; second < follower.rail_count; ++second) {
      if (leader.rails[first].network == follower.rails[second].network) return {first, second};
    }
  }
  return {0, 0};
}

Record decision(Record::Kind kind, Token token, std::string_view refusal) {
  return Record{.kind = kind, .refused = !refusal.empty(), .token = token}.with(refusal);
}

}  // namespace

OfiChannel::OfiChannel(Common& common, Connection connection, Token token)
    : common_(common),
      connection_(std::move(connection)),
      token_(token),
      bulk_(common.nics, common.lessor, common.exposures, common.host, peer_, *this),
      now_(os::now()),
      deadline_(now_ + common.host.settings().connect_timeout / 2),
      next_shortage_check_(now_ + shortage_patience) {
  try {
    prepare();
  } catch (const Error& error) {
    refusal_ = error.what();
  }
  common_.host.poller().add(connection_.socket.get(), EPOLLIN, this);
  watched_ = true;
  Record hello = decision(Record::Kind::hello, token_, refusal_);
  hello.detours = common.host.settings().allows("tcp") ? 1 : 0;
  // The inventory's is out of date once the NIC has been opened anew.
  hello.address = address_;
  write(hello);
  wake();
}

OfiChannel::~OfiChannel() {
  unwatch();
  unlink();
}

void OfiChannel::prepare() {
  const Inventory& ours = common_.nics.inventory();
  peer_ = read_inventory(connection_.peer_inventory, ours);
  std::size_t rail = 0;
  if (connection_.leader) {
    std::tie(rail, peer_rail_) = packet_rails(ours, peer_);
  } else {
    std::tie(peer_rail_, rail) = packet_rails(peer_, ours);
  }
  nic_ = common_.nics.opened()[rail];
  address_ = nic_->rail.route_table().address(Traffic::packets);
  nic_->open_packets();
  // The leader dials once it has the follower's token.
  if (!connection_.leader)
    open_flow(nic_->rail.route_table().answer(Traffic::packets, peer_.rails[peer_rail_].address, token_));
}

void OfiChannel::open_flow(RoutePointer route) {
  const std::size_t size =
      std::min<std::size_t>(nic_->rail.limits().packet, peer_.rails[peer_rail_].packet_size);
  nic_->open_packets();
  auto carrier = std::make_unique<NicCarrier>(*nic_->packets, std::move(route));
  first_carrier_ = carrier.get();
  flow_.emplace(std::move(carrier), size / 8 * 8);
}

void OfiChannel::on_hello(const Record& record) try {
  peer_greeted_ = true;
  if (record.refused != 0) return refuse(record.text());
  if (!refusal_.empty()) return;
  detours_ = record.detours != 0 && common_.host.settings().allows("tcp");
  RouteTable& route_table = nic_->rail.route_table();
  if (connection_.leader) {
    open_flow(route_table.dial(Traffic::packets, record.address, record.token));
  } else if (!nic_->rail.connected() && record.address != peer_.rails[peer_rail_].address) {
    open_flow(route_table.answer(Traffic::packets, record.address, token_));
  }
  flow_->begin(record.token);
  first_carrier_->route().start();
} catch (const Error& error) {
  refuse(error.what());
}

void OfiChannel::refuse(std::string_view reason) {
  if (refusal_.empty()) refusal_ = reason.empty() ? "the peer gave no reason" : reason;
}

/// The follower sends nothing before it has heard the leader, since a provider that connects on first use
/// may drop a connection, with its packets, when both ends begin at once. The leader knocks until answered.
void OfiChannel::make_contact() {
  if (flow_->heard()) {
    flow_->service();
  } else if (connection_.leader && now_ >= next_knock_ && first_carrier_->route().posted.empty() &&
             flow_->knock()) {
    next_knock_ = now_ + knock_pause_;
    knock_pause_ *= 2;
  }
}

/// Each end writes two records and reads two, so a declined socket is left clean.
bool OfiChannel::agree() {
  read_socket();
  // The socket is not read after the peer's verdict, so a hang-up must be polled for.
  if (watched_ && peer_decided_ && !decided_ && os::hung_up(connection_.socket.get()))
    lose_socket("the peer closed its connection or died");
  if (flow_ && peer_greeted_ && refusal_.empty()) make_contact();
  if (!decided_) {
    if (flow_ && !first_carrier_->failure().empty()) refuse(first_carrier_->failure());
    if (nic_ != nullptr && !nic_->rail.failure().empty()) refuse(nic_->rail.failure());
    const auto timeout = common_.host.settings().connect_timeout / 2;
    if (now_ >= next_shortage_check_ && !(flow_ && flow_->heard())) {
      next_shortage_check_ = now_ + shortage_patience;
      if (const std::string shortage = descriptor_shortage(); !shortage.empty()) refuse(shortage);
    }
    if (now_ >= deadline_) refuse(fmt::format("no packet came through in {}", format_duration(timeout)));
    if (!refusal_.empty() || (peer_greeted_ && flow_->heard())) {
      write(decision(Record::Kind::verdict, token_, refusal_));
      decided_ = true;
      deadline_ = now_ + common_.host.settings().connect_timeout;
    }
  } else if (!peer_decided_ && now_ >= deadline_) {
    socket_failure_.emplace(Errc::timed_out, "the peer did not say whether its NIC works");
  }

  if (socket_failure_) {
    state_ = State::finished;
    common_.host.on_failed(connection_.serial, *socket_failure_);
  } else if (decided_ && peer_decided_) {
    conclude();
  }
  return state_ != State::agreeing;
}

void OfiChannel::conclude() {
  const std::string& family = common_.nics.family();
  const std::string earlier = connection_.remarks.empty() ? "" : connection_.remarks + "; ";
  if (!refusal_.empty()) {
    const std::string reason =
        fmt::format("the {} NIC{}{} cannot reach the peer: {}", family, nic_ != nullptr ? " " : "",
                    nic_ != nullptr ? nic_->rail.name() : "", refusal_);
    if (common_.host.settings().allows("tcp")) warn_once("ofi-peer", reason + ". Using TCP instead.");
    connection_.remarks = earlier + reason;
    unwatch();
    state_ = State::finished;
    common_.host.on_declined(std::move(connection_));
    return;
  }

  const std::size_t stripes = std::min(common_.nics.size(), max_rails);
  traits_.link = "ofi";
  traits_.reason = fmt::format("{}both ends have {}; using the NIC {}", earlier, family, nic_->rail.name());
  if (nic_->rail.limits().access == 0) {
    traits_.reason += ", which has no RMA, so bulk data is copied through packets";
  } else if (stripes > 1) {
    traits_.reason += fmt::format(", and up to {} NICs for bulk data", stripes);
  }
  first_reason_ = traits_.reason;
  failover_.emplace(common_.nics, socket_, *flow_, bulk_.lanes(), Failover::Terms{connection_.leader, token_},
                    *nic_, *std::exchange(first_carrier_, nullptr));
  traits_.max_body = flow_->max_body();
  traits_.eager_limit = eager_limit;
  traits_.host_acknowledges = nic_->rail.limits().acknowledges;
  state_ = State::open;
  common_.host.on_channel(connection_.serial, *this);
  flow_->release(*this);
}

void OfiChannel::on_ready(std::uint32_t) {
  read_socket();
  wake();
}

/// True if a record came.
bool OfiChannel::read_socket() {
  int count = 0;
  // What follows the peer's verdict may belong to the next link.
  for (; watched_ && count < records_per_poll && !(state_ == State::agreeing && peer_decided_); ++count) {
    const Record* record = socket_.read();
    if (record == nullptr) break;
    on_record(*record);
  }
  if (watched_ && !socket_.failure().empty()) lose_socket(socket_.failure());
  return count > 0;
}

void OfiChannel::on_record(const Record& record) {
  const bool agreeing = state_ == State::agreeing;
  if (agreeing && !peer_greeted_ && record.kind == Record::Kind::hello) {
    on_hello(record);
  } else if (agreeing && peer_greeted_ && record.kind == Record::Kind::verdict) {
    peer_decided_ = true;
    if (record.refused != 0) refuse(record.text());
  } else if (!agreeing && record.kind == Record::Kind::query) {
    status_due_ = true;
  } else if (!agreeing && record.kind == Record::Kind::status) {
    on_status(record);
  } else if (!agreeing && record.kind == Record::Kind::farewell) {
    flow_->acknowledge(record.arrived, record.limit);
    farewell_ = record.sent;
    end("the peer closed its endpoint");
  } else if (!agreeing && detours_ && record.kind == Record::Kind::packet) {
    on_packet(socket_.packet());
  } else if (!agreeing && detours_ && failover_->on_record(record)) {
    describe_path();
  } else if (agreeing || record.kind != Record::Kind::heartbeat) {
    lose_socket("the peer sent a record that the ofi link does not expect");
  }
}

void OfiChannel::write(const Record& record) {
  socket_.write(record);
  if (socket_.backlog() > 0) wake();
}

void OfiChannel::describe_path() {
  traits_.reason = failover_->story().empty() ? first_reason_ : first_reason_ + "; " + failover_->story();
}

void OfiChannel::on_failure(const std::string& failure) {
  if (!detours_) return end(fmt::format("the NIC {} lost the peer ({})", nic_->rail.name(), failure));
  failover_->detour(failure);
  describe_path();
  stalled_answers_ = 0;
  wake();
}

void OfiChannel::lose_socket(std::string_view reason) {
  if (!socket_failure_) socket_failure_.emplace(Errc::peer_lost, std::string(reason));
  unwatch();
  // What our NIC has acknowledged counts as delivered, so none of it may stay queued past the deadline.
  while (failover_ && failover_->nic().rail.reap()) {
  }
  end(reason);
  deadline_ = os::now() + grace;
}

void OfiChannel::unwatch() {
  if (std::exchange(watched_, false)) common_.host.poller().remove(connection_.socket.get(), this);
}

void OfiChannel::on_packet(Bytes packet) {
  if (!flow_ || broken_off_ || state_ == State::finished) [[unlikely]]
    return;
  if (const auto header = load<PacketHeader>(packet.data()); header.kind == PacketHeader::Kind::probe)
      [[unlikely]] {
    if (failover_) failover_->on_probe(header.sequence);
  } else if (!flow_->receive(packet, state_ == State::agreeing ? nullptr : this)) {
    break_off("a packet out of turn");
  }
  if (state_ != State::open || flow_->needs_service()) wait_for_poll();
}

void OfiChannel::on_frames(Bytes frames) {
  while (!frames.empty() && (state_ == State::open || state_ == State::ending) && !broken_off_) {
    if (frames.size() < sizeof(wire::Header)) return break_off("a cut frame");
    const auto header = load<wire::Header>(frames.data());
    const std::size_t size = sizeof header + round_up(header.size, 8);
    if (size > frames.size()) return break_off("a cut frame");
    const std::byte* body = frames.data() + sizeof header;
    frames = frames.subspan(size);
    if (header.type == wire::Type::payload) {
      receiver_->on_payload({body, header.size});
    } else if (header.type < wire::Type::first_private) [[likely]] {
      receiver_->on_frame(header, body);
    } else if (bulk_.on_notice(header.type, {body, header.size})) {
      wake();
    } else {
      break_off("an unknown frame");
    }
  }
}

void OfiChannel::notify(wire::Type type, Bytes body) {
  if (state_ != State::open) return;
  std::byte* room = notices_.empty() ? flow_->reserve(body.size()) : nullptr;
  if (room != nullptr) {
    copy_bytes(room, body.data(), body.size());
    flow_->commit({static_cast<std::uint32_t>(body.size()), type});
  } else {
    notices_.push_back({type, {body.begin(), body.end()}});
  }
  wake();
}

void OfiChannel::send_notices() {
  for (; !notices_.empty(); notices_.pop_front()) {
    const Notice& notice = notices_.front();
    std::byte* room = flow_->reserve(notice.body.size());
    if (room == nullptr) return;
    copy_bytes(room, notice.body.data(), notice.body.size());
    flow_->commit({static_cast<std::uint32_t>(notice.body.size()), notice.type});
  }
}

std::byte* OfiChannel::reserve(std::size_t size) {
  std::byte* body = flow_->reserve(size);
  if (body == nullptr) wake();
  return body;
}

void OfiChannel::commit(wire::Header header, bool more) {
  flow_->commit(header);
  if (more || !flow_->flush()) wake();
}

std::size_t OfiChannel::write_payload(memory::Segments segments, bool more) {
  const std::size_t total = memory::total_size(segments);
  memory::Cursor cursor(segments, total);
  while (cursor.left() > 0) {
    // Payload may be cut anywhere, so it first fills the packet that holds its frame.
    const std::size_t room = flow_->room();
    const std::size_t piece = std::min(cursor.left(), room > 0 ? room : traits_.max_body);
    std::byte* body = reserve(piece);
    if (body == nullptr) return total - cursor.left();
    cursor.gather(body, piece);
    flow_->commit({static_cast<std::uint32_t>(piece), wire::Type::payload});
  }
  if (more || !flow_->flush()) wake();
  return total;
}

std::optional<transport::ExposureId> OfiChannel::expose(const memory::Buffer& buffer, MutableBytes& ticket) {
  report_cuts();
  return common_.exposures.expose(buffer, peer_, ticket);
}

void OfiChannel::withdraw(transport::ExposureId exposure) {
  if (common_.exposures.end(exposure)) return;
  bulk_.entrances().cut();
  common_.cuts = true;
  wake();
}

void OfiChannel::release(transport::ExposureId exposure) { common_.exposures.end(exposure); }

transport::Channel::Start OfiChannel::access(transport::PullId id, const Access& access) {
  if (state_ != State::open || !bulk_.transfers().access(id, access)) return Start::declined;
  wake();
  return Start::started;
}

bool OfiChannel::prepare_access(std::uint64_t key) {
  return state_ != State::open || bulk_.transfers().prepare_access(key);
}

bool OfiChannel::pull(transport::PullId pull, Bytes ticket, const memory::Buffer& into) {
  if (state_ != State::open || !bulk_.transfers().pull(pull, ticket, into)) return false;
  wake();
  return true;
}

void OfiChannel::abandon(transport::PullId pull) {
  bulk_.transfers().abandon(pull);
  wake();  // While it waited for its reads, it may have taken completions that need serving.
}

std::size_t OfiChannel::undelivered() {
  const std::size_t bytes = flow_->unconfirmed();
  if (state_ == State::open && flow_->needs_service() && !linked()) wake();
  // A peer that has closed, or that denies having got the packets, knows better than its NIC.
  const bool nic_knows = traits_.host_acknowledges && !farewell_ && stalled_answers_ < stalled_answers_needed;
  return nic_knows ? std::min(bytes, flow_->unsent()) : bytes;
}

void OfiChannel::close() {
  bulk_.transfers().abandon_all();
  notices_.clear();
  if (state_ == State::open) {
    flow_->flush();
    flow_->stop_receiving();
    write({.kind = Record::Kind::farewell,
           .arrived = flow_->arrived(),
           .limit = flow_->grant(),
           .sent = flow_->committed()});
    state_ = State::lingering;
    deadline_ = os::now() + common_.host.settings().close_timeout;
  } else {
    state_ = State::finished;
  }
  wake();
}

void OfiChannel::end(std::string_view reason) {
  if (state_ != State::open) return;
  state_ = State::ending;
  reason_.emplace(Errc::peer_lost, std::string(reason));
  deadline_ = os::now() + (farewell_ ? common_.host.settings().close_timeout : grace);
}

void OfiChannel::break_off(std::string_view what) {
  broken_off_ = true;
  const std::string reason = fmt::format("the peer's NIC sent {}", what);
  if (state_ == State::agreeing) return lose_socket(reason);
  end(reason);
}

bool OfiChannel::serve() {
  bool worked = false;
  if (state_ == State::agreeing) {
    worked = agree();
    if (state_ == State::agreeing) return false;
  }
  if (state_ == State::open && detours_ && nic_failed()) on_failure(failover_->carrier()->failure());
  worked = socket_.flush() || worked;
  if (detoured()) [[unlikely]] {
    // A program that polls would otherwise hear the socket only ten times a second.
    worked = read_socket() || worked;
    if (state_ == State::open && detoured()) failover_->advance(os::now());
    if (!traits_.reason.ends_with(failover_->story())) describe_path();
  }
  for (int budget = 32; budget > 0 && state_ == State::open && bulk_.busy() && bulk_.advance(*receiver_);
       --budget) {
    worked = true;
  }
  const bool sending = state_ == State::open || state_ == State::ending || state_ == State::lingering;
  if (sending) {
    if (!notices_.empty()) send_notices();
    if (state_ == State::lingering) flow_->unconfirmed();
    worked = flow_->service() || worked;
    if (flow_->holds_frames()) common_.host.poll_soon();
    if (std::exchange(status_due_, false)) {
      write({.kind = Record::Kind::status, .arrived = flow_->arrived(), .limit = flow_->grant()});
    }
  }
  if (state_ != State::open) worked = settle() || worked;
  if (state_ == State::open && !bulk_.busy() && notices_.empty() && !flow_->needs_service() && !detoured() &&
      socket_.backlog() == 0) {
    unlink();
  }
  return worked;
}

/// Takes the last step of ending or lingering, if its time has come.
bool OfiChannel::settle() {
  const bool late = now_ >= deadline_ || broken_off_;
  if (state_ == State::ending && (late || farewell_ == flow_->arrived())) {
    state_ = State::finished;
    bulk_.transfers().abandon_all();
    receiver_->on_closed(*reason_);
    return true;
  }
  if (state_ == State::lingering &&
      (late || socket_failure_ || farewell_ || flow_->unconfirmed() == 0 || nic_failed())) {
    state_ = State::finished;
    return true;
  }
  return false;
}

void OfiChannel::tick(os::Time now) {
  now_ = now;
  if (state_ == State::open) {
    bulk_.tick(now);
    if (!connection_.local) socket_.watch(now);
    if (!socket_.failure().empty()) lose_socket(socket_.failure());
    watch_packets(now);
  } else if (state_ == State::ending && flow_->arrived() != last_arrived_) {
    deadline_ = std::max(deadline_, now + grace);
  }
  if (flow_) last_arrived_ = flow_->arrived();
  if (state_ != State::open || bulk_.busy() || flow_->needs_service()) wake();
}

/// A peer that computes takes no packets, so silence on the NIC proves nothing. Only a peer that keeps
/// answering over the socket that the packets have not come shows that they are lost.
void OfiChannel::watch_packets(os::Time now) {
  if (nic_failed()) return on_failure(failover_->carrier()->failure());
  if (flow_->acknowledged() == flow_->committed() || flow_->acknowledged() != last_acknowledged_) {
    last_acknowledged_ = flow_->acknowledged();
    unconfirmed_since_ = stalled_since_ = os::never;
    stalled_answers_ = 0;
    return;
  }
  unconfirmed_since_ = std::min(unconfirmed_since_, now);
  const auto silence = std::min(detours_ && stalled_answers_ > 0 ? silence_before_detour : longest_silence,
                                common_.host.settings().peer_timeout / 8);
  if (!query_sent_ && now - unconfirmed_since_ >= silence) {
    write({.kind = Record::Kind::query});
    query_sent_ = true;
    unconfirmed_since_ = now;
  }
}

void OfiChannel::on_status(const Record& record) {
  query_sent_ = false;
  if (!flow_->acknowledge(record.arrived, record.limit)) {
    return lose_socket("the peer confirmed packets that were never sent");
  }
  if (flow_->acknowledged() != last_acknowledged_ || flow_->acknowledged() == flow_->committed() ||
      detoured())
    return;
  stalled_since_ = std::min(stalled_since_, now_);
  const auto timeout = common_.host.settings().peer_timeout;
  if (++stalled_answers_ < stalled_answers_needed || state_ != State::open) return;
  if (detours_) {
    on_failure("it delivers nothing");
  } else if (now_ - stalled_since_ >= timeout) {
    end(
        fmt::format("the peer is alive, but the NIC {} has delivered nothing to it for {}. Check "
                    "the network, or leave the NICs out with FI_SENNIT_LINKS=shm,tcp",
                    nic_->rail.name(), format_duration(timeout)));
  }
}

void OfiChannel::wait_for_poll() {
  if (!linked()) common_.waiting.push_back(*this);
}

void OfiChannel::wake() {
  wait_for_poll();
  common_.news = true;
  common_.host.poll_soon();
}

}  // namespace sennit::transport::ofi
