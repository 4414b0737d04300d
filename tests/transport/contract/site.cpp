#include "transport/contract/site.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "tls/pair.hpp"

namespace sennit::test {
namespace {

using namespace std::chrono_literals;

std::vector<Site*> sites;

void poll_all() {
  bool worked = false;
  for (Site* site : sites) worked = (!site->paused && site->poll()) || worked;
  if (!worked) sched_yield();
}

std::pair<os::Descriptor, os::Descriptor> unix_pair() {
  int pair[2] = {-1, -1};
  auto first = os::Descriptor::open("make a socket pair", [&] {
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0 ? pair[0] : -1;
  });
  return {std::move(first), os::Descriptor::try_open([&] { return pair[1]; })};
}

std::pair<os::Descriptor, os::Descriptor> loopback_pair() {
  const auto open = [](int flags) {
    return os::Descriptor::open("make a socket",
                                [&] { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | flags, 0); });
  };
  const os::Descriptor listener = open(0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(listener.get(), name, size) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), name, &size) != 0) {
    os::throw_errno("listen on loopback");
  }
  os::Descriptor first = open(SOCK_NONBLOCK);
  if (::connect(first.get(), name, size) != 0 && errno != EINPROGRESS)
    os::throw_errno("connect over loopback");
  auto second = os::Descriptor::open(
      "accept", [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  const int on = 1;
  for (const int end : {first.get(), second.get()}) setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return {std::move(first), std::move(second)};
}

}  // namespace

std::string noise(std::size_t size, std::uint64_t seed) {
  std::string bytes(round_up(size, 8), 0);
  char* const data = bytes.data();
  std::uint64_t word = seed * 0x9e3779b97f4a7c15 + 1;
  for (std::size_t offset = 0; offset < size; offset += 8) {
    word = (word ^ word >> 29) * 0xbf58476d1ce4e5b9 + 1;
    std::memcpy(data + offset, &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

void End::check_call() const {
  EXPECT_TRUE(site->polling) << "a receiver was called from outside a poll";
  EXPECT_NE(channel, nullptr) << "a receiver was called after its channel had closed";
}

void End::on_frame(wire::Header header, const std::byte* body) {
  check_call();
  frames.push_back(
      {header.type, header.flags, {reinterpret_cast<const char*>(body), header.size}, payload.size()});
  if (after_frame) after_frame();
}

void End::on_payload(Bytes bytes) {
  check_call();
  payload.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

memory::Segments End::landing(std::span<iovec> room, std::size_t limit) {
  check_call();
  if (landing_zone.empty() || room.empty() || limit == 0) return {};
  room[0] = {landing_zone.data(), std::min(limit, landing_zone.size())};
  return room.first(1);
}

void End::on_landed(std::size_t size) {
  check_call();
  payload.append(landing_zone, 0, size);
}

void End::on_pulled(transport::PullId pull, bool succeeded) {
  check_call();
  EXPECT_TRUE(pulled.emplace(pull, succeeded).second) << "a pull ended twice";
}

void End::on_closed(const Error& reason) {
  check_call();
  closed = reason;
  if (at_end) at_end();
  channel = nullptr;
}

bool End::try_send(std::string_view body, bool more, std::uint8_t flags) const {
  std::byte* room = channel->reserve(body.size());
  if (room == nullptr) return false;
  copy_bytes(room, body.data(), body.size());
  channel->commit({static_cast<std::uint32_t>(body.size()), wire::Type::message, flags}, more);
  return true;
}

void End::send(std::string_view body, bool more, std::uint8_t flags) const {
  until([&] { return try_send(body, more, flags); }, "room for a frame");
}

void End::send_payload(std::string_view bytes) const {
  until(
      [&] {
        // Two segments of a copy that is spoilt at once, since the link may keep no pointer.
        std::string copy(bytes.substr(0, 300 * KiB));
        const std::size_t cut = copy.size() / 3;
        const iovec segments[] = {{copy.data(), cut}, {copy.data() + cut, copy.size() - cut}};
        bytes.remove_prefix(channel->write_payload(segments, false));
        std::memset(copy.data(), 0, copy.size());
        return bytes.empty();
      },
      "room for payload");
}

void End::close() { std::exchange(channel, nullptr)->close(); }

bool End::outcome(transport::PullId pull) {
  until([&] { return pulled.contains(pull); }, "a pull to end");
  return pulled.extract(pull).mapped();
}

Site::Site(const Rig& rig, Settings settings) : encrypts(rig.encrypted), settings_(std::move(settings)) {
  settings_.rail = rig.rail;
  link = rig.make(*this);
  if (!link) throw std::runtime_error("there is no " + rig.name + " link on this host");
  sites.push_back(this);
}

Site::~Site() {
  std::erase(sites, this);
  link.reset();
}

void Site::on_channel(std::uint64_t serial, transport::Channel& channel) {
  End& end = ends_.at(serial);
  EXPECT_FALSE(end.channel != nullptr || end.declined || end.failed) << "a connection was answered twice";
  end.channel = &channel;
  channel.attach(end);
}

void Site::on_declined(Connection connection) {
  const std::uint64_t serial = connection.serial;
  ends_.at(serial).declined = std::move(connection);
}

void Site::on_failed(std::uint64_t serial, const Error& reason) { ends_.at(serial).failed = reason; }

End& Site::adopt(Connection connection) {
  connection.serial = 100 + ends_.size();
  End& end = ends_[connection.serial];
  end.site = this;
  link->adopt(std::move(connection));
  next_tick_ = {};
  return end;
}

bool Site::poll() {
  if (ends_.empty()) return false;
  polling = true;
  poll_requested = false;
  bool worked = poller_.dispatch();
  if (const os::Time now = os::now(); now >= next_tick_) {
    link->tick(now);
    next_tick_ = now + 20ms;
  }
  worked = link->poll() || worked;
  polling = false;
  return worked;
}

bool Site::sleep(int milliseconds, const std::function<void()>& meanwhile) {
  until([&] { return link->arm(); }, "the link to let us sleep");
  paused = true;
  meanwhile();
  paused = false;
  pollfd descriptor{poller_.descriptor(), POLLIN};
  const bool woken = ::poll(&descriptor, 1, milliseconds) == 1;
  link->disarm();
  return woken;
}

void until(const std::function<bool()>& done, const char* what) {
  const os::Time deadline = os::now() + 30s;
  while (!done()) {
    if (os::now() > deadline) throw std::runtime_error(std::string("gave up waiting for ") + what);
    poll_all();
  }
}

void idle(std::chrono::milliseconds time) {
  const os::Time end = os::now() + time;
  do {
    poll_all();
  } while (os::now() < end);
}

Sockets greet(Site& leader, Site& follower, bool local) {
  auto [first, second] = local ? unix_pair() : loopback_pair();
  Sockets sockets{{.socket = std::move(first),
                   .local = local,
                   .leader = true,
                   .peer_inventory = follower.link->inventory()},
                  {.socket = std::move(second),
                   .local = local,
                   .leader = false,
                   .peer_inventory = leader.link->inventory()}};
  if (leader.encrypts) {
    SessionPair pair;
    sockets.leader.session = std::move(pair.dialer);
    sockets.follower.session = std::move(pair.listener);
  }
  return sockets;
}

Ends adopt(Site& leader, Site& follower, Sockets sockets) {
  const Ends ends{leader.adopt(std::move(sockets.leader)), follower.adopt(std::move(sockets.follower))};
  const auto answered = [](const End& end) { return end.channel != nullptr || end.declined || end.failed; };
  until([&] { return answered(ends.near) && answered(ends.far); }, "the link to answer");
  return ends;
}

Ends connect(Site& leader, Site& follower, bool local) {
  const Ends ends = adopt(leader, follower, greet(leader, follower, local));
  for (const End* end : {&ends.near, &ends.far}) {
    if (end->failed) throw Error(*end->failed);
    if (end->declined) throw std::runtime_error("the link declined: " + end->declined->remarks);
  }
  return ends;
}

Exposed::Exposed(End& source, std::vector<iovec> segments, const memory::Placement* placement)
    : ticket(wire::max_ticket), source_(source), segments_(std::move(segments)) {
  MutableBytes room = ticket;
  id_ = source.channel->expose({segments_, memory::total_size(segments_), placement}, room);
  EXPECT_EQ(room.data(), ticket.data());
  ticket.resize(room.size());
}

Exposed::~Exposed() {
  if (id_) source_.channel->release(*id_);
}

void Exposed::withdraw() {
  if (id_) source_.channel->withdraw(*id_);
  id_.reset();
}

Lent::Lent(Site& owner, std::uint64_t key, std::size_t size, std::uint8_t rights)
    : bytes(noise(size, key)),
      region{key, reinterpret_cast<std::byte*>(bytes.data()), size, 4096, rights},
      owner_(&owner) {
  EXPECT_TRUE(owner.table.add(region));
}

void Lent::close() {
  Site* owner = std::exchange(owner_, nullptr);
  if (owner != nullptr && owner->table.remove(region) && owner->link) owner->link->forget(region);
}

Scatter::Scatter(Site& site, const Lent& target, bool writes, std::size_t count)
    : local(site, 999, target.bytes.size(), 0), target_(target), writes_(writes) {
  const std::size_t stride = target.bytes.size() / count;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t size = stride - 1 - i % 5;
    blocks.push_back({target.region.key, target.region.origin + i * 7 % count * stride + 1, size});
    segments_.push_back({&local.bytes[i * stride], size});
  }
}

void Scatter::refill() {
  static std::uint64_t seed = 1000;
  noise(local.bytes.size(), ++seed).copy(local.bytes.data(), local.bytes.size());
}

bool Scatter::start(End& end) {
  using Start = transport::Channel::Start;
  const std::size_t size = memory::total_size(segments_);
  const Start start = end.channel->access(id, {writes_, {segments_, size}, blocks, {}, 1, size});
  if (start == Start::done) end.pulled[id] = true;
  return start != Start::declined;
}

bool Scatter::outcome(End& end) {
  return end.outcome(id);
}  // NOLINT(readability-convert-member-functions-to-static)

bool Scatter::moved() const {
  return std::ranges::equal(blocks, segments_, [&](const wire::Block& block, const iovec& segment) {
    return std::memcmp(&target_.bytes[block.address - target_.region.origin], segment.iov_base, block.size) ==
           0;
  });
}

void LinkContract::SetUp() {
  alarm(60);  // Ends a case that hangs inside a call, where no wait of ours can give up.
  here_ = std::make_unique<Site>(GetParam());
  if (GetParam().self) {
    near_ = far_ = &here_->adopt({.local = true, .leader = true});
    until([&] { return near_->channel != nullptr; }, "a channel");
    return;
  }
  there_ = std::make_unique<Site>(GetParam());
  const Ends ends = connect(*here_, *there_, GetParam().local);
  near_ = &ends.near;
  far_ = &ends.far;
}

void LinkContract::TearDown() {
  here_.reset();
  there_.reset();
  alarm(0);
}

}  // namespace sennit::test
