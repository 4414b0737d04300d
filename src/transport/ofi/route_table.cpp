// The two kinds of lower endpoint: connectionless (FI_EP_RDM) and connected (FI_EP_MSG).
#include <cerrno>
#include <cstdlib>
#include <map>
#include <new>

#include "base/error.hpp"
#include "transport/ofi/rail.hpp"

namespace sennit::transport::ofi {
namespace {

/// `needed` is what the endpoint cannot work without: an address vector, or the shared receive queue.
Owned<fid_ep> open_endpoint(Rail& rail, fi_info& info, fid_eq* events, fid* needed) {
  auto endpoint = open_object<fid_ep>(
      "fi_endpoint", [&](fid_ep** opened) { return fi_endpoint(rail.domain(), &info, opened, nullptr); });
  rail.configure(endpoint.get());
  if (events != nullptr) {
    const int result = fi_ep_bind(endpoint.get(), &events->fid, 0);
    // A connectionless provider that refuses the queue has nothing to put there.
    if (info.ep_attr->type == FI_EP_MSG) check("fi_ep_bind", result);
  }
  check("fi_ep_bind", fi_ep_bind(endpoint.get(), needed, 0));
  check("fi_ep_bind", fi_ep_bind(endpoint.get(), &rail.queue()->fid, FI_TRANSMIT | FI_RECV));
  check("fi_enable", fi_enable(endpoint.get()));
  return endpoint;
}

/// Even an endpoint that only reads and writes gets some packets of the provider's own.
constexpr std::size_t spare_depth = 128;

class Entry;

/// A connectionless endpoint with an address vector of its own, since some providers cannot share one.
struct Port {
  struct Peer {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    std::size_t routes = 0;
  };

  Port(Rail& rail, fid_eq* events, Traffic traffic) {
    fi_av_attr attributes{};
    attributes.type = rail.info().domain_attr->av_type;
    vector = open_object<fid_av>("fi_av_open", [&](fid_av** opened) {
      return fi_av_open(rail.domain(), &attributes, opened, nullptr);
    });
    const Info info = duplicate(&rail.info());
    if (traffic != Traffic::packets) {
      info->rx_attr->size = std::min(info->rx_attr->size, spare_depth);
      info->tx_attr->size =
          std::min(info->tx_attr->size, traffic == Traffic::outgoing ? Rail::max_accesses : spare_depth);
    }
    endpoint = open_endpoint(rail, *info, events, &vector->fid);
    address = address_of(&endpoint->fid);
  }
  ~Port() { close(); }

  /// Also breaks its routes.
  void stop();

  void close() {
    while (Region* region = regions.pop_front()) region->close();
    endpoint.reset();
    vector.reset();
  }

  Owned<fid_av> vector;
  Owned<fid_ep> endpoint;
  Address address;
  std::map<Address, Peer> peers;
  List<Entry> routes;
  List<Region> regions;
};

class Entry final : public Route, public ListHook<> {
 public:
  Entry(Rail& owner, std::shared_ptr<Port> port, const Address& peer) : Route(owner), port_(std::move(port)) {
    peer_ = port_->peers.try_emplace(peer).first;
    Port::Peer& known = peer_->second;
    if (known.routes == 0) {
      const int count = fi_av_insert(port_->vector.get(), peer.bytes.data(), 1, &known.address, 0, nullptr);
      if (count != 1) {
        port_->peers.erase(peer_);
        check("fi_av_insert", count < 0 ? count : -FI_EADDRNOTAVAIL);
      }
    }
    ++peer_->second.routes;
    port_->routes.push_back(*this);
    endpoint = port_->endpoint.get();
    address = peer_->second.address;
    state = State::open;
  }

  ~Entry() override {
    unlink();
    if (--peer_->second.routes > 0) return;
    if (port_->vector) fi_av_remove(port_->vector.get(), &address, 1, 0);
    port_->peers.erase(peer_);
  }

  void stop() override { port_->stop(); }
  using Route::cancel_posted;
  using Route::mark_stopped;

 private:
  std::shared_ptr<Port> port_;
  std::map<Address, Port::Peer>::iterator peer_;
};

void Port::stop() {
  close();
  routes.for_each([](Entry& route) { route.mark_stopped(); });
  routes.for_each([](Entry& route) { route.cancel_posted(); });
}

/// An endpoint for each kind of traffic. Those for reads and writes open on first use, and again after a
/// stop.
class Connectionless final : public RouteTable {
 public:
  explicit Connectionless(Rail& rail) : rail_(rail) {
    // efa reports failures of its own packets on an event queue, and aborts the process if it has none.
    fi_eq_attr attributes{};
    attributes.wait_obj = FI_WAIT_NONE;
    fid_eq* events = nullptr;
    const int result = fi_eq_open(rail.fabric(), &attributes, &events, nullptr);
    if (result != -FI_ENOSYS) check("fi_eq_open", result);
    if (result == 0) events_.reset(events);
    port(Traffic::packets);
  }

  ~Connectionless() override {
    for (const std::shared_ptr<Port>& port : ports_) {
      if (port) port->stop();
    }
  }

  fid_ep* inbox() override { return ports_[0]->endpoint.get(); }
  fid_ep* sample() override { return inbox(); }
  Address address(Traffic traffic) override { return port(traffic)->address; }

  RoutePointer dial(Traffic traffic, const Address& peer, Token) override {
    return RoutePointer(new Entry(rail_, port(traffic), peer));
  }
  RoutePointer answer(Traffic traffic, const Address& peer, Token token) override {
    return dial(traffic, peer, token);
  }
  void stop_incoming() override {
    if (const auto& incoming = ports_[static_cast<std::size_t>(Traffic::incoming)]) incoming->stop();
  }

  Binding binding(Traffic traffic) override {
    Port& owner = *port(traffic);
    return {owner.endpoint.get(), &owner.regions};
  }

  /// An event names no operation, and a peer's death is enough to cause one. It is only taken off the queue:
  /// an operation that it leaves unfinished ends by its deadline.
  bool poll() override {
    for (bool more = events_ != nullptr; more;) {
      newer::Padded<fi_eq_err_entry> entry{};
      std::uint32_t event = 0;
      const ssize_t size = fi_eq_read(events_.get(), &event, &entry, sizeof entry, 0);
      more = (size == -FI_EAVAIL ? fi_eq_readerr(events_.get(), &entry, 0) : size) > 0;
    }
    return false;
  }

 private:
  const std::shared_ptr<Port>& port(Traffic traffic) {
    std::shared_ptr<Port>& port = ports_[static_cast<std::size_t>(traffic)];
    if (!port || !port->endpoint) port = std::make_shared<Port>(rail_, events_.get(), traffic);
    return port;
  }

  Rail& rail_;
  Owned<fid_eq> events_;
  std::array<std::shared_ptr<Port>, 3> ports_;  ///< By Traffic.
};

class Connected;

class Wire final : public Route, public ListHook<> {
 public:
  Wire(Rail& owner, Connected& route_table, Token token, bool dials)
      : Route(owner), token(token), dials(dials), route_table_(route_table) {}
  ~Wire() override { unlink(); }

  void start() override;
  void stop() override {
    mark_stopped();
    connection.reset();
    cancel_posted();
  }
  void hang_up() override { stop(); }

  const Token token;
  const bool dials;
  Address peer;
  Owned<fid_ep> connection;

 private:
  Connected& route_table_;
};

/// Every connection takes its receives from one shared queue, so memory does not grow with the peers.
class Connected final : public RouteTable {
 public:
  explicit Connected(Rail& rail) : rail_(rail) {
    fi_eq_attr attributes{};
    attributes.wait_obj = FI_WAIT_UNSPEC;
    events_ = open_object<fid_eq>("fi_eq_open", [&](fid_eq** opened) {
      return fi_eq_open(rail.fabric(), &attributes, opened, nullptr);
    });
    inbox_ = open_object<fid_ep>("fi_srx_context", [&](fid_ep** opened) {
      return fi_srx_context(rail.domain(), rail.info().rx_attr, opened, nullptr);
    });
    listener_ = open_object<fid_pep>("fi_passive_ep", [&](fid_pep** opened) {
      return fi_passive_ep(rail.fabric(), &rail.info(), opened, nullptr);
    });
    check("fi_pep_bind", fi_pep_bind(listener_.get(), &events_->fid, 0));
    check("fi_listen", fi_listen(listener_.get()));
    address_ = address_of(&listener_->fid);
  }

  ~Connected() override {
    while (Wire* wire = wires_.pop_front()) wire->stop();
  }

  fid_ep* inbox() override { return inbox_.get(); }
  fid_ep* sample() override { return nullptr; }
  Address address(Traffic) override { return address_; }

  RoutePointer dial(Traffic, const Address& peer, Token token) override { return add(peer, token, true); }
  RoutePointer answer(Traffic, const Address& peer, Token token) override { return add(peer, token, false); }

  bool poll() override {
    bool any = false;
    while (next_event()) any = true;
    connecting = find([](const Wire& wire) { return wire.state == Route::State::opening; }) != nullptr;
    return any;
  }

  void connect(Wire& wire) {
    const Info info = duplicate(&rail_.info());
    std::free(info->dest_addr);
    info->dest_addr = std::calloc(1, wire.peer.bytes.size());
    if (info->dest_addr == nullptr) throw std::bad_alloc();
    std::memcpy(info->dest_addr, wire.peer.bytes.data(), wire.peer.bytes.size());
    info->dest_addrlen = wire.peer.size;
    open(wire, *info);
    check("fi_connect", fi_connect(wire.endpoint, info->dest_addr, &wire.token, sizeof wire.token));
  }

 private:
  RoutePointer add(const Address& peer, Token token, bool dials) {
    auto* wire = new Wire(rail_, *this, token, dials);
    wire->peer = peer;
    wires_.push_back(*wire);
    connecting = true;
    return RoutePointer(wire);
  }

  template <typename Test>
  Wire* find(Test&& test) const {
    Wire* wire = wires_.front();
    while (wire != nullptr && !test(*wire)) wire = wires_.after(*wire);
    return wire;
  }

  /// An event may be of an endpoint that has closed since, so its pointer is only compared.
  Wire* owner_of(const fid* endpoint) const {
    return find([&](const Wire& wire) { return wire.connection && &wire.connection->fid == endpoint; });
  }

  void open(Wire& wire, fi_info& info) {
    info.ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    wire.connection = open_endpoint(rail_, info, events_.get(), &inbox_->fid);
    wire.endpoint = wire.connection.get();
  }

  bool next_event() {
    alignas(fi_eq_cm_entry) std::array<std::byte, sizeof(fi_eq_cm_entry) + 256> buffer{};
    std::uint32_t event = 0;
    // If a dialer goes before it has said anything, tcp takes an old EAGAIN for the cause and keeps its
    // socket.
    errno = 0;
    const ssize_t size = fi_eq_read(events_.get(), &event, buffer.data(), buffer.size(), 0);
    if (size == -FI_EAVAIL) {
      newer::Padded<fi_eq_err_entry> error{};
      if (fi_eq_readerr(events_.get(), &error, 0) <= 0) return false;
      if (Wire* wire = owner_of(error.fid))
        wire->mark_broken(fmt::format("connecting: {}", explain(error.err)));
      return true;
    }
    if (size <= 0) return false;
    const auto* entry = reinterpret_cast<const fi_eq_cm_entry*>(buffer.data());
    if (event == FI_CONNREQ) {
      accept(Info(entry->info), load<Token>(buffer.data() + sizeof *entry));
    } else if (Wire* wire = owner_of(entry->fid)) {
      if (event == FI_SHUTDOWN) wire->mark_broken("the connection ended");
      if (event == FI_CONNECTED && wire->state == Route::State::opening) wire->state = Route::State::open;
    }
    return true;
  }

  /// Only a peer that was told the token, over the authenticated socket, is let in.
  void accept(const Info& request, Token token) {
    Wire* wire = find([&](const Wire& candidate) {
      return !candidate.dials && candidate.token == token && !candidate.connection &&
             candidate.state == Route::State::opening;
    });
    if (wire == nullptr) {
      fi_reject(listener_.get(), request->handle, nullptr, 0);
      return;
    }
    try {
      open(*wire, *request);
      check("fi_accept", fi_accept(wire->endpoint, nullptr, 0));
    } catch (const Error& error) {
      wire->mark_broken(error.what());
    }
  }

  Rail& rail_;
  Owned<fid_eq> events_;
  Owned<fid_ep> inbox_;
  Owned<fid_pep> listener_;
  Address address_;
  List<Wire> wires_;
};

void Wire::start() try {
  if (dials && !connection && state == State::opening) route_table_.connect(*this);
} catch (const Error& error) {
  mark_broken(error.what());
}

}  // namespace

std::unique_ptr<RouteTable> make_connectionless(Rail& rail) { return std::make_unique<Connectionless>(rail); }
std::unique_ptr<RouteTable> make_connected(Rail& rail) { return std::make_unique<Connected>(rail); }

}  // namespace sennit::transport::ofi
