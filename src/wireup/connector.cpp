#include "wireup/connector.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/text.hpp"
#include "os/interfaces.hpp"
#include "os/path_watch.hpp"
#include "os/process.hpp"
#include "os/socket.hpp"
#include "wireup/key_file.hpp"
#include "wireup/privacy.hpp"

namespace sennit::wireup {
namespace {

using namespace std::chrono_literals;
using Stage = wire::Greeting::Stage;
using Path = wire::Greeting::Path;
using Setback = Itinerary::Setback;

/// The kernel repeats an unanswered request ever more rarely, so a new socket takes over after this long.
constexpr auto connect_allowance = 2500ms;
constexpr auto first_lookup_pause = 100ms;
/// A name is looked up for as long as it is dialled, since it may be about to move to a new host.
constexpr auto longest_lookup_pause = 1000ms;
/// How often a dial past its deadline looks whether its peer is still stopped.
constexpr auto stopped_peer_period = 1s;
constexpr auto accept_pause = 10ms;
/// A stranger that has begun its greeting properly is not dropped for another before this.
constexpr auto greeting_allowance = 250ms;
/// A run that is this late shows that the process was stopped.
constexpr auto oversleep = 500ms;

wire::Credentials make_credentials(const Settings& settings, bool accepts_key) {
  wire::Credentials credentials{.accepts_key = accepts_key};
  wire::fill_random(credentials.secret);
  credentials.identity = wire::Identity::of(credentials.secret);
  if (accepts_key) credentials.key = load_or_create_key(settings);
  return credentials;
}

/// The most unproved connections at a time. The rest of the descriptors are the program's.
std::size_t max_strangers() { return std::clamp<std::uint64_t>(os::descriptor_limit() / 4, 4, 2048); }

Error socket_error(int number) {
  if (number == ECONNRESET || number == EPIPE) return {Errc::peer_lost, "it hung up during the greeting"};
  const Error error = os::system_error("open a socket", number);
  return error.code() == Errc::exhausted
             ? error
             : Error(Errc::unreachable, lowercase(std::generic_category().message(number)));
}

Setback setback_of(int number, const Itinerary::Place& place) {
  switch (number) {
    case ECONNREFUSED:
      if (!place.address) return Setback::hopeless;
      return os::is_own_address(place.address->ip) ? Setback::refused_here : Setback::refused_there;
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ENETDOWN:
    case EHOSTDOWN:
    case EADDRNOTAVAIL:
    case ETIMEDOUT:
      return Setback::unrouted;
    // A crowded listener drops greetings, or has a full queue. One that has ended refuses the next try.
    case ECONNRESET:
    case EPIPE:
    case EAGAIN:
      return Setback::passing;
    default:
      return Setback::hopeless;
  }
}

}  // namespace

/// One connection whose greeting has not ended.
class Connector::Attempt final : os::Watcher {
 public:
  /// The other end dialled.
  Attempt(Connector& connector, os::Descriptor accepted, bool is_local)
      : socket(std::move(accepted)),
        local(is_local),
        deadline(os::now() + connector.settings_.connect_timeout),
        connector_(connector),
        greeting_(std::in_place, connector.own_,
                  wants_encryption(connector.settings_, os::remote_address(socket.get())),
                  local ? Path::local : Path::open) {
    connector_.poller_.add(socket.get(), EPOLLIN, this);
  }
  Attempt(Connector& connector, os::Descriptor opened, Dial& for_dial, Place& tried)
      : socket(std::move(opened)),
        dial(&for_dial),
        place(&tried),
        local(!tried.address),
        deadline(local ? os::never : os::now() + connect_allowance),
        connector_(connector) {
    connector_.poller_.add(socket.get(), EPOLLOUT, this);
  }
  ~Attempt() { leave(); }

  [[nodiscard]] bool connecting() const { return !greeting_; }
  wire::Greeting& greeting() { return greeting_.value(); }

  /// The socket of a dial has turned writable.
  void say_hello() {
    if (const int number = os::take_error(socket.get()); number != 0 && !local) fail_socket(number);
    // A listener that starts late may have made the key only now.
    if (dial->target.address.keyed && !connector_.own_.key)
      connector_.own_.key = load_key(connector_.settings_);
    greeting_.emplace(connector_.own_, wants_encryption(connector_.settings_, place->address),
                      dial->target.address, local && os::is_trusted(socket.get()) ? Path::local : Path::open);
    // If this fails, reading tells why: a listener that refuses does not wait for the hello.
    os::send_bytes(socket.get(), greeting_->take_output());
    connector_.poller_.change(socket.get(), EPOLLIN, this);
    deadline = os::never;
  }

  /// The attempt is over, and is removed at the end of the run.
  os::Descriptor leave() {
    if (socket) connector_.poller_.remove(socket.get(), this);
    dial = nullptr;
    return std::move(socket);
  }

  /// A greeting is far smaller than an empty socket's buffer, so one call takes all of it.
  void speak() {
    const std::vector<std::byte> output = greeting().take_output();
    const ssize_t count = output.empty() ? 0 : os::send_bytes(socket.get(), output);
    if (count != std::ssize(output)) fail_socket(count < 0 ? static_cast<int>(-count) : EIO);
  }

  /// False if nothing has arrived.
  bool listen() {
    std::array<std::byte, 1024> room{};
    const ssize_t count =
        os::receive_bytes(socket.get(), MutableBytes(room).first(std::min(room.size(), greeting().wanted())));
    if (count == -EAGAIN) return false;
    if (count <= 0) fail_socket(count == 0 ? ECONNRESET : static_cast<int>(-count));
    greeting().feed(Bytes(room).first(static_cast<std::size_t>(count)));
    return true;
  }

  /// The other end dialled, and has not proved itself yet.
  [[nodiscard]] bool is_stranger() const {
    return socket && dial == nullptr && greeting_.value().stage() != Stage::choice;
  }

  void give_up(Setback setback, const Error& error) {
    if (dial != nullptr) dial->itinerary.fail(*place, setback, error, os::now());
    leave();
  }

  void on_ready(std::uint32_t /*events*/) override {
    try {
      connector_.advance(*this);
    } catch (...) {
      const Error error = current_error();
      if (socket && greeting_) os::send_bytes(socket.get(), greeting_->take_output());
      give_up(error.code() == Errc::again ? Setback::full : setback_, error);
    }
  }

  os::Descriptor socket;
  Dial* dial = nullptr;  ///< This and the place are null if the other end dialled.
  Place* place = nullptr;
  bool local;
  os::Time deadline;  ///< For a stranger's greeting, or for a dial's TCP handshake.

 private:
  [[noreturn]] void fail_socket(int number) {
    if (dial != nullptr) setback_ = setback_of(number, *place);
    throw socket_error(number);
  }

  Connector& connector_;
  std::optional<wire::Greeting> greeting_;
  Setback setback_ = Setback::hopeless;
};

class Connector::Acceptor final : public os::Watcher {
 public:
  Acceptor(Connector& connector, const Listeners::Socket& listener)
      : connector_(connector), listener_(listener) {}
  void on_ready(std::uint32_t /*events*/) override { connector_.accept(listener_); }
  [[nodiscard]] int descriptor() const { return listener_.descriptor.get(); }

 private:
  Connector& connector_;
  const Listeners::Socket& listener_;
};

Connector::Connector(const Settings& settings, Plan plan, std::function<void(ConnectorEvent)> report)
    : settings_(settings),
      report_(std::move(report)),
      own_(make_credentials(settings, plan.chosen.has_value())),
      listeners_(settings, own_.identity, plan.chosen),
      address_{false, own_.secret, listeners_.port(), listeners_.ips()} {
  own_.details = std::move(plan.details);
  own_.details.peer_timeout_ms = static_cast<std::uint32_t>(settings.peer_timeout.count());
  own_.details.port = listeners_.port();
  own_.details.ips = listeners_.ips();
  poller_.add(signal_.descriptor(), EPOLLIN, nullptr);
  for (const Listeners::Socket& listener : listeners_.sockets()) {
    poller_.add(listener.descriptor.get(), EPOLLIN, &acceptors_.emplace_back(*this, listener));
  }
}

Connector::~Connector() = default;

void Connector::dial(DialId id, Target target, std::optional<os::Time> deadline) {
  const os::Time now = os::now();
  const bool keyed = target.address.keyed;
  command(Dial{.id = id,
               .target = std::move(target),
               .start = now,
               .deadline = deadline.value_or(now + settings_.connect_timeout),
               .callers_deadline = deadline.has_value(),
               .itinerary{keyed, now}});
}

void Connector::cancel(DialId id) { command(id); }

void Connector::forget(const wire::Identity& identity) { command(identity); }

void Connector::command(Command command) {
  const std::lock_guard lock(mutex_);
  commands_.push_back(std::move(command));
  signal_.raise();
}

void Connector::take_commands() {
  signal_.clear();
  std::unique_lock lock(mutex_);
  auto commands = std::exchange(commands_, {});
  lock.unlock();
  for (Command& command : commands) {
    if (const auto* identity = std::get_if<wire::Identity>(&command)) {
      connected_.erase(*identity);
    } else if (const auto* id = std::get_if<DialId>(&command)) {
      const auto dial = std::ranges::find(dials_, *id, &Dial::id);
      if (dial == dials_.end()) continue;
      drop_attempts(*dial);
      dials_.erase(dial);
    } else if (Dial& dial = dials_.emplace_back(std::get<Dial>(std::move(command)));
               !dial.target.address.keyed) {
      dial.identity = wire::Identity::of(dial.target.address.secret);
      dial.itinerary.include_this_host();
    }
  }
}

/// Time in which this process did not run is no fault of the other ends.
void Connector::restart_deadlines(os::Time now) {
  for (Dial& dial : dials_) {
    if (!dial.callers_deadline) dial.deadline = now + settings_.connect_timeout;
  }
  for (Attempt& attempt : attempts_) {
    if (attempt.dial == nullptr) attempt.deadline = now + settings_.connect_timeout;
  }
}

os::Time Connector::run(os::Time now) {
  take_commands();
  if (now - oversleep > due_) restart_deadlines(now);
  if (now >= accept_at_) set_accepting(true);
  for (int round = 0; round < 64 && poller_.dispatch(); ++round) take_commands();
  for (Attempt& attempt : attempts_) {
    if (now >= attempt.deadline) attempt.give_up(Setback::unrouted, {Errc::unreachable, "timed out"});
  }
  os::Time next = accept_at_;
  dials_.remove_if([&](Dial& dial) {
    bool alive = false;
    try {
      alive = step(dial, now);
    } catch (...) {
      report_(DialFailed{dial.id, current_error()});
    }
    if (alive) {
      next = std::min({next, dial.itinerary.next_time(), dial.lookup_at, dial.deadline});
    } else {
      drop_attempts(dial);
    }
    return !alive;
  });
  attempts_.remove_if([](const Attempt& attempt) { return !attempt.socket; });
  for (const Attempt& attempt : attempts_) next = std::min(next, attempt.deadline);
  due_ = std::max(next, now);
  return next;
}

/// False if the dial has ended.
bool Connector::step(Dial& dial, os::Time now) {
  if (dial.identity && (dial.identity == own_.identity || connected_.contains(*dial.identity))) {
    report_(DialRedundant{dial.id});
    return false;
  }
  if (now < dial.deadline || extend_deadline(dial, now)) {
    look_up(dial, now);
    while (Place* place = dial.itinerary.open_next(now)) {
      if (place->address) {
        try_remote(dial, *place, now);
      } else {
        try_local(dial, *place, now);
      }
    }
    if (!dial.itinerary.exhausted()) return true;
  }
  fail_dial(dial, now);
  return false;
}

/// Waits for a process of this user's that is stopped, as under a debugger, and then gives it time to answer.
bool Connector::extend_deadline(Dial& dial, os::Time now) {
  const auto local = std::ranges::find_if(
      attempts_, [&](const Attempt& attempt) { return attempt.dial == &dial && attempt.local; });
  if (dial.callers_deadline || local == attempts_.end() || !os::is_own_user(local->socket.get()))
    return false;
  const bool stopped = os::may_be_stopped(os::remote_process(local->socket.get()));
  if (!std::exchange(dial.was_stopped, stopped) && !stopped) return false;
  dial.deadline = now + (stopped ? stopped_peer_period : settings_.connect_timeout);
  return true;
}

/// Gives the itinerary its IP addresses.
void Connector::look_up(Dial& dial, os::Time now) {
  const wire::Address& address = dial.target.address;
  const auto pause =
      std::clamp<std::chrono::nanoseconds>((now - dial.start) / 4, first_lookup_pause, longest_lookup_pause);
  if (now >= dial.lookup_at && dial.target.host.empty()) {
    dial.itinerary.set_addresses(os::with_scopes(address.ips), address.port);
    dial.lookup_at = os::never;
  } else if (now >= dial.lookup_at) {
    dial.lookup = resolver_.look_up(dial.target.host);
    dial.lookup_at = dial.lookup ? os::never : now + first_lookup_pause;
  }
  const os::Resolver::Answer* answer = dial.lookup ? dial.lookup->answer() : nullptr;
  if (answer == nullptr) return;
  if (answer->failure) {
    dial.lookup_failure = answer->failure->what();
  } else {
    dial.itinerary.set_addresses(os::with_scopes(answer->ips), address.port);
  }
  dial.lookup.reset();
  dial.lookup_at = now + pause;
}

void Connector::try_local(Dial& dial, Place& place, os::Time now) {
  Error error(Errc::unreachable, "");
  for (const std::string& name : local_names(settings_, dial.identity.value())) {
    if (os::Descriptor socket = os::connect_unix(name)) {
      attempts_.emplace_back(*this, std::move(socket), dial, place);
      return;
    }
    const int number = errno;
    error = number == ECONNREFUSED || number == ENOENT ? Error(Errc::unreachable, "it is not here")
                                                       : socket_error(number);
    // To go on would put a peer on this host on the network for good.
    if (error.code() == Errc::exhausted) throw Error(error);
    if (number == EAGAIN) return dial.itinerary.fail(place, Setback::passing, error, now);
  }
  dial.itinerary.fail(place, Setback::hopeless, error, now);
}

void Connector::try_remote(Dial& dial, Place& place, os::Time now) {
  if (!dial.target.address.keyed && !settings_.allows("tcp") && !settings_.allows("ofi")) {
    dial.itinerary.fail(place, Setback::hopeless, {Errc::unreachable, "ruled out by FI_SENNIT_LINKS"}, now);
  } else if (os::Descriptor socket = os::connect_tcp(place.address.value())) {
    attempts_.emplace_back(*this, std::move(socket), dial, place);
  } else {
    const int number = errno;
    dial.itinerary.fail(place, setback_of(number, place), socket_error(number), now);
  }
}

void Connector::fail_dial(Dial& dial, os::Time now) {
  const auto allowed = dial.callers_deadline
                           ? std::chrono::round<std::chrono::milliseconds>(dial.deadline - dial.start)
                           : settings_.connect_timeout;
  for (const Attempt& attempt : attempts_) {
    if (attempt.dial != &dial || (attempt.connecting() && !attempt.place->outcome.empty())) continue;
    attempt.place->outcome =
        fmt::format("{} after {}", attempt.connecting() ? "timed out" : "connected, but no greeting",
                    format_duration(std::max(allowed, 0ms)));
  }
  Errc code = dial.itinerary.code();
  const bool unexplained = code == Errc::unreachable;
  if (unexplained && dial.callers_deadline && now >= dial.deadline) code = Errc::timed_out;
  const std::string tried = dial.itinerary.outcomes();
  std::string text = fmt::format("tried {}.", tried.empty() ? "nothing in the time allowed" : tried);
  if (!dial.target.host.empty() && !dial.itinerary.has_addresses()) {
    text = !dial.lookup_failure.empty()
               ? dial.lookup_failure
               : "the look-up of its name has not ended. Check the name servers, or give an IP address.";
  } else if (dial.target.host.empty() && dial.target.address.ips.empty()) {
    text += " It has no network address: if it still runs, give both ends the same FI_SENNIT_LINKS.";
  } else if (unexplained && dial.target.address.keyed) {
    text += " Check that an endpoint listens there, and that no firewall is in the way.";
  } else if (unexplained) {
    text += " If it still runs, set FI_SENNIT_INTERFACES to a network that both hosts share.";
  }
  report_(DialFailed{dial.id, {code, text}});
}

void Connector::drop_attempts(Dial& dial, const Attempt* kept) {
  for (Attempt& attempt : attempts_) {
    if (attempt.dial != &dial || &attempt == kept) continue;
    dial.itinerary.withdraw(*attempt.place);
    attempt.leave();
  }
}

void Connector::accept(const Listeners::Socket& listener) {
  const auto strangers =
      std::ranges::count_if(attempts_, [](const Attempt& attempt) { return attempt.is_stranger(); });
  if (static_cast<std::size_t>(strangers) >= max_strangers() && !drop_stranger()) return set_accepting(false);
  // A descriptor that comes free just now must not go to a client, or no later one could be refused.
  if (!refuser_.restock()) return drop_stranger() ? void() : set_accepting(false);
  try {
    if (os::Descriptor socket = os::accept_from(listener.descriptor.get())) {
      attempts_.emplace_back(*this, std::move(socket), listener.local).on_ready(EPOLLIN);
      return;
    }
  } catch (const std::exception&) {
    return;  // The dialer sees the connection close, and tries again.
  }
  const int number = errno;
  if (number == EAGAIN || number == ECONNABORTED || drop_stranger()) return;
  if ((number == EMFILE || number == ENFILE) && strangers == 0 && refuser_.refuse(listener.descriptor.get()))
    return;
  set_accepting(false);
}

/// The oldest that has not even said hello, or else the oldest that has had its time. False if there is none.
bool Connector::drop_stranger() {
  auto found = std::ranges::find_if(attempts_, [](Attempt& attempt) {
    return attempt.is_stranger() && attempt.greeting().stage() == Stage::hello;
  });
  if (found == attempts_.end()) {
    const os::Time due = os::now() + settings_.connect_timeout - greeting_allowance;
    found = std::ranges::find_if(
        attempts_, [&](const Attempt& attempt) { return attempt.is_stranger() && attempt.deadline < due; });
  }
  if (found != attempts_.end()) found->leave();
  return found != attempts_.end();
}

/// A connection that cannot be accepted now would keep this thread spinning.
void Connector::set_accepting(bool accepting) {
  accept_at_ = accepting ? os::never : os::now() + accept_pause;
  for (Acceptor& acceptor : acceptors_)
    poller_.change(acceptor.descriptor(), accepting ? EPOLLIN : 0U, &acceptor);
}

void Connector::advance(Attempt& attempt) {
  if (attempt.connecting()) attempt.say_hello();
  wire::Greeting& greeting = attempt.greeting();
  while (greeting.wanted() > 0) {
    const Stage before = greeting.stage();
    if (!attempt.listen()) return;
    if (before == Stage::challenge && greeting.stage() != before && !identify(attempt)) return;
    attempt.speak();
  }
  if (greeting.stage() == Stage::choosing) {
    greeting.choose(!connected_.contains(greeting.peer()));
    attempt.speak();
  }
  conclude(attempt);
}

/// The listener has proved itself. False if the attempt has ended for that, before we said any more.
bool Connector::identify(Attempt& attempt) {
  Dial& dial = *attempt.dial;
  if (!dial.target.address.keyed) return true;
  const wire::Identity& identity = attempt.greeting().peer();
  if (attempt.local && identity != dial.identity) fail(Errc::unreachable, "another endpoint answered");
  drop_attempts(dial, &attempt);
  const bool is_new = std::exchange(dial.identity, identity) != identity;
  if (is_new) report_(Identified{dial.id, identity});
  const bool known = identity == own_.identity || connected_.contains(identity);
  if (is_new && !known) {
    dial.itinerary.include_this_host();
    const os::Time now = os::now();
    try_local(dial, *dial.itinerary.open_next(now), now);
  }
  if (known || (!attempt.local && dial.itinerary.is_on_this_host())) {
    dial.itinerary.withdraw(*attempt.place);
    attempt.leave();
    return false;
  }
  dial.itinerary.settle_on(*attempt.place);
  return true;
}

void Connector::conclude(Attempt& attempt) {
  wire::Greeting& greeting = attempt.greeting();
  if (greeting.stage() == Stage::stream) return report_(StreamOffered{greeting.token(), attempt.leave()});
  if (greeting.stage() == Stage::passed_over) {
    // The chosen connection is about to end this dial, unless the peer has yet to notice that it is dead.
    return attempt.give_up(Setback::passing, {Errc::unreachable, "it still has an earlier connection"});
  }
  const wire::Details& details = greeting.peer_details();
  const auto peer_timeout =
      std::min(settings_.peer_timeout, std::chrono::milliseconds(details.peer_timeout_ms));
  if (!attempt.local) os::tune_tcp(attempt.socket.get(), peer_timeout);
  const std::optional<SocketAddress> remote = os::remote_address(attempt.socket.get());
  std::string privacy = attempt.local ? ""
                                      : describe_privacy(settings_, greeting.wants_encryption(),
                                                         greeting.peer_wants_encryption());
  connected_.insert(greeting.peer());
  const bool dialled = attempt.dial != nullptr;
  if (dialled) attempt.dial->itinerary.withdraw(*attempt.place);
  const bool same_network = attempt.local && os::is_abstract(attempt.socket.get());
  report_(Connected{greeting.peer(),
                    details,
                    remote,
                    {.socket = attempt.leave(),
                     .local = attempt.local,
                     .leader = greeting.leader(),
                     .dialled = dialled,
                     .peer_inventory = details.inventory,
                     .peer_timeout = peer_timeout,
                     .session = greeting.take_session()},
                    same_network,
                    std::move(privacy)});
}

}  // namespace sennit::wireup
