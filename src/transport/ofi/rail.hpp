// One NIC, opened through its own libfabric provider. It hides how providers differ, going by what each
// reports: the rest of the link sees routes, regions and operations.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/list.hpp"
#include "memory/placement.hpp"
#include "transport/ofi/format.hpp"
#include "transport/ofi/library.hpp"

namespace sennit::transport::ofi {

class Rail;
class Route;

/// Something posted to the NIC. The provider may write to the context until the operation ends.
struct Operation : fi_context2, ListHook<Route> {
  class Owner {
   public:
    /// Called from wherever the rail is reaped, so it only takes note: it calls neither rail nor engine.
    virtual void on_done(Operation& operation, std::size_t received, int error) = 0;

   protected:
    ~Owner() = default;
  };

  Owner* owner = nullptr;
  Route* route = nullptr;  ///< Null for a receive.
};

/// The way to one endpoint of a peer: a connection, or an entry in an address vector.
class Route {
 public:
  enum class State : std::uint8_t { opening, open, broken };

  explicit Route(Rail& owner) : rail(owner) {}
  virtual ~Route() = default;

  /// The peer has called RouteTable::answer, so a dialled route may connect.
  virtual void start() {}
  /// Breaks the route and ends its operations, which then touch no memory. Where routes share an
  /// endpoint, it breaks them all.
  virtual void stop() = 0;
  /// Nobody will post to it again.
  virtual void hang_up() {}

  /// Keeps the first reason.
  void mark_broken(std::string_view reason);
  void track(Operation& operation) {
    operation.route = this;
    posted.push_back(operation);
  }

  Rail& rail;
  fid_ep* endpoint = nullptr;
  fi_addr_t address = FI_ADDR_UNSPEC;
  State state = State::opening;
  bool stopped = false;        ///< It was broken by this end.
  bool proven = false;         ///< A read has come through.
  std::uint32_t accesses = 0;  ///< The reads and writes among `posted`.
  std::size_t access_bytes = 0;
  std::size_t bytes_in_doubt = 0;  ///< Of the engine's frames, in sends that have not succeeded.
  std::string failure;
  List<Operation, Route> posted;

 protected:
  void mark_stopped();
  /// After the endpoint is closed: ends the operations that the provider dropped without a completion.
  void cancel_posted();
};

/// A route outlives its user until its operations have ended.
struct Retire {
  void operator()(Route* route) const;
};
using RoutePointer = std::unique_ptr<Route, Retire>;

/// Reads and writes never share an endpoint with packets: a refused one ends the connection that it came
/// over, and closing an endpoint, at either end, is the one way to stop them that every provider has.
enum class Traffic : std::uint8_t {
  packets,
  outgoing,  ///< Our reads and writes.
  incoming,  ///< Those of peers.
};

/// What memory is registered for: libfabric's access flags, of one kind of traffic.
using Use = std::uint64_t;

/// Registered memory.
class Region : public ListHook<> {
 public:
  Region(Owned<fid_mr> registration, const void* start, bool virtual_addresses);
  ~Region() { unlink(); }

  /// False once the endpoint that it was bound to has closed.
  [[nodiscard]] bool usable() const { return registration_ != nullptr; }
  void close() { registration_.reset(); }

  [[nodiscard]] void* descriptor() const { return descriptor_; }
  [[nodiscard]] Place place(const void* address) const {
    return {reinterpret_cast<std::uintptr_t>(address) - origin_, key_};
  }

 private:
  Owned<fid_mr> registration_;
  void* descriptor_;
  std::uint64_t key_;
  std::uintptr_t origin_;
};

/// A rail's endpoints, and how routes are made from them. Calls throw when the provider refuses.
class RouteTable {
 public:
  /// It stops the routes that are left, which may outlive it.
  virtual ~RouteTable() = default;

  /// Where receives are posted.
  virtual fid_ep* inbox() = 0;
  /// The endpoint to ask about limits; null if there is none before the first route.
  virtual fid_ep* sample() = 0;
  /// What peers must be told about the endpoint for that traffic.
  virtual Address address(Traffic traffic) = 0;

  // One end dials and the other answers, with the same token.
  virtual RoutePointer dial(Traffic traffic, const Address& peer, Token token) = 0;
  virtual RoutePointer answer(Traffic traffic, const Address& peer, Token token) = 0;
  /// Stops the incoming traffic that no route stands for any more.
  virtual void stop_incoming() {}

  /// For FI_MR_ENDPOINT: the endpoint to bind a region to, and the list of those to close before it.
  struct Binding {
    fid_ep* endpoint = nullptr;
    List<Region>* regions = nullptr;
  };
  virtual Binding binding(Traffic) { return {}; }

  /// Empties the event queue. True if a route may have changed.
  virtual bool poll() = 0;

  /// Routes wait for events that only poll() brings.
  bool connecting = false;
};

std::unique_ptr<RouteTable> make_connectionless(Rail& rail);
std::unique_ptr<RouteTable> make_connected(Rail& rail);

/// The name of an endpoint, or an error.
Address address_of(fid* endpoint);

class Rail {
 public:
  struct Limits {
    std::size_t packet = 0;
    std::size_t access = 0;  ///< Of a read or write; 0 if the NIC has no RMA.
    std::size_t receives = 0;
    bool device = false;        ///< It may be able to reach device memory.
    bool acknowledges = false;  ///< A send succeeds only once the peer's NIC has it.
    bool serves = false;        ///< It answers peers' reads and writes with no poll.
    bool revokes = false;       ///< Closing an uncached registration stops them, even halfway.
    bool caches = false;        ///< A registration outlives its close, unless it is asked not to.
    bool costly = false;        ///< Each registration of host memory is dear.
  };
  /// The completion queue has room for this many of each at once. Some NICs do not guard against an overrun,
  /// so nothing is posted that is not counted here. That rules out fi_inject, whose entries are hidden.
  static constexpr std::size_t max_receives = 2048;
  static constexpr std::size_t max_sends = 1024;
  static constexpr std::size_t max_accesses = 512;

  /// Throws, naming the call that failed.
  explicit Rail(Info info);
  ~Rail();

  /// Stops every route and closes every endpoint, so that the NIC touches no memory. Regions stay.
  void close_endpoints();
  /// After that: tries a new queue and new endpoints. failure() says whether they opened.
  void reopen();

  [[nodiscard]] fi_info& info() const { return *info_; }
  [[nodiscard]] const char* name() const { return info_->domain_attr->name; }
  [[nodiscard]] const Limits& limits() const { return limits_; }
  [[nodiscard]] fid_fabric* fabric() const { return fabric_.get(); }
  [[nodiscard]] fid_domain* domain() const { return domain_.get(); }
  [[nodiscard]] fid_cq* queue() const { return queue_.get(); }
  /// Throws if the NIC has failed as a whole.
  [[nodiscard]] RouteTable& route_table() const;
  [[nodiscard]] bool connecting() const { return route_table_ && route_table_->connecting; }
  /// As in RouteTable. They do nothing while there are no endpoints.
  bool poll_events() { return route_table_ && route_table_->poll(); }
  void stop_incoming() {
    if (route_table_) route_table_->stop_incoming();
  }
  /// Not empty once the NIC has failed as a whole.
  [[nodiscard]] const std::string& failure() const { return failure_; }

  /// Sets what Sennit wants of an endpoint that is not yet enabled.
  void configure(fid_ep* endpoint);

  /// Whether host memory must be registered for our own reads and writes.
  [[nodiscard]] bool registers_local() const { return has(FI_MR_LOCAL); }
  /// Whether a route keeps the order of its reads and writes.
  [[nodiscard]] bool connected() const { return info_->ep_attr->type == FI_EP_MSG; }
  /// Throws if the NIC cannot reach that memory. `placement` is null for host memory.
  enum class Caching : std::uint8_t { allowed, avoided };
  std::unique_ptr<Region> enrol(MutableBytes memory, Use use, const memory::Placement* placement = nullptr,
                                Caching caching = Caching::allowed);

  /// Hands a batch of completions to their owners. True if there was any.
  bool reap();
  void retire(Route* route);
  /// Frees the retired routes whose operations have ended.
  void sweep();

  /// Negative if the provider has nothing to sleep on.
  [[nodiscard]] int wait_descriptor() const { return wait_descriptor_; }
  /// 0 if the descriptor will signal the next completion, -FI_EAGAIN if there is work now, or an error.
  int try_wait();

 private:
  [[nodiscard]] bool has(int mode) const { return (info_->domain_attr->mr_mode & mode) != 0; }
  void open_queue();
  void open_endpoints();
  void find_limits();
  void probe_registrations();
  bool repeats_keys(std::uint64_t flags);
  bool reap_error();
  Owned<fid_mr> register_memory(MutableBytes memory, Use use, const memory::Placement* placement,
                                std::uint64_t flags);
  int register_with_key(fi_mr_attr& attributes, std::uint64_t flags, fid_mr*& registration);

  Info info_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_cq> queue_;
  std::unique_ptr<RouteTable> route_table_;
  std::vector<std::unique_ptr<Route>> retired_;
  Limits limits_;
  int wait_descriptor_ = -1;
  std::uint64_t last_key_;
  std::uint64_t key_step_;
  std::string failure_;
};

std::uint64_t random_word();

/// Why this process cannot open a descriptor; empty if it can. A provider that lacks one to accept a
/// connection with reports nothing, so whoever waits for a connection asks here.
std::string descriptor_shortage();
/// Some NICs need no descriptor for a peer, so a connection gets this long before a shortage is blamed.
constexpr std::chrono::milliseconds shortage_patience{100};

}  // namespace sennit::transport::ofi
