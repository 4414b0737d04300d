#include "wireup/connector.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/text.hpp"
#include "os/socket.hpp"
#include "wireup/key_file.hpp"

namespace sennit::wireup {
namespace {

using namespace std::chrono_literals;
using Stage = wire::Greeting::Stage;

/// The head start that each candidate address has over the next.
constexpr auto stagger = 20ms;
constexpr auto retry_pause = 50ms;
constexpr auto accept_pause = 10ms;
/// A stranger that has begun its greeting properly is not dropped for another before this.
constexpr auto greeting_allowance = 250ms;
/// A run that is this late shows that the process was stopped.
constexpr auto oversleep = 500ms;
constexpr const char* this_host = "this host";

wire::Credentials make_credentials(const Settings& settings, bool accepts_key) {
  wire::Credentials credentials{.accepts_key = accepts_key};
  wire::fill_random(credentials.secret);
  credentials.identity = wire::Identity::of(credentials.secret);
  if (accepts_key) credentials.key = load_key(settings);
  return credentials;
}

os::Descriptor open_reserve() {
  return os::Descriptor::try_open([] { return open("/", O_PATH | O_CLOEXEC); });
}

/// The most unproved connections at a time. The rest of the descriptors are the program's.
std::size_t max_strangers() { return std::clamp<std::uint64_t>(os::descriptor_limit() / 4, 4, 2048); }

Error socket_error(int number) {
  if (number == ECONNRESET || number == EPIPE) {
    return {Errc::peer_lost,
            "it hung up during the greeting, as it does when it ends or has reached its limit RLIMIT_NOFILE"};
  }
  const Error error = os::system_error("open a socket", number);
  return error.code() == Errc::exhausted
             ? error
             : Error(Errc::unreachable, lowercase(std::generic_category().message(number)));
}

}  // namespace

/// One connection whose greeting has not ended.
class Connector::Attempt final : os::Watcher {
 public:
  Attempt(Connector& connector, os::Descriptor opened, bool is_local, Dial* for_dial, std::string place)
      : socket(std::move(opened)),
        greeting(for_dial != nullptr ? wire::Greeting(connector.own_, for_dial->target)
                                     : wire::Greeting(connector.own_)),
        dial(for_dial),
        local(is_local),
        connecting(dial != nullptr),
        where(std::move(place)),
        deadline(os::now() + connector.settings_.connect_timeout),
        connector_(connector) {
    connector_.poller_.add(socket.get(), connecting ? EPOLLOUT : EPOLLIN, this);
  }
  ~Attempt() { leave(); }

  /// The attempt is over, and is removed at the end of the run.
  os::Descriptor leave() {
    if (socket) connector_.poller_.remove(socket.get(), this);
    dial = nullptr;
    return std::move(socket);
  }

  /// A greeting is far smaller than an empty socket's buffer, so one call takes all of it.
  void speak() {
    const std::vector<std::byte> output = greeting.take_output();
    const ssize_t count = output.empty() ? 0 : os::send_bytes(socket.get(), output);
    if (count != std::ssize(output)) throw socket_error(count < 0 ? static_cast<int>(-count) : EIO);
    if (std::exchange(connecting, false)) connector_.poller_.change(socket.get(), EPOLLIN, this);
  }

  /// False if nothing has arrived.
  bool listen() {
    std::array<std::byte, 1024> room{};
    const ssize_t count =
        os::receive_bytes(socket.get(), MutableBytes(room).first(std::min(room.size(), greeting.wanted())));
    if (count == -EAGAIN) return false;
    if (count <= 0) throw socket_error(count == 0 ? ECONNRESET : static_cast<int>(-count));
    greeting.feed(Bytes(room).first(static_cast<std::size_t>(count)));
    return true;
  }

  /// The other end dialled, and has not proved itself yet.
  [[nodiscard]] bool is_stranger() const {
    return socket && dial == nullptr && greeting.stage() != Stage::choice;
  }

  void on_ready(std::uint32_t /*events*/) override {
    try {
      connector_.advance(*this);
    } catch (...) {
      const Error error = current_error();
      if (dial != nullptr) {
        note(*dial, where, error.what(), error.code());
        // A server on a chosen port may be about to start.
        dial->again |= dial->target.keyed && connecting && error.code() == Errc::unreachable;
        // A crowded listener drops greetings. One that has ended refuses the next try.
        dial->again |= error.code() == Errc::peer_lost;
        dial->next_step = {};
      }
      if (socket && !connecting) os::send_bytes(socket.get(), greeting.take_output());
      leave();
    }
  }

  os::Descriptor socket;
  wire::Greeting greeting;
  Dial* dial;  ///< Null if the other end dialled.
  bool local;
  bool connecting;
  std::string where;
  os::Time deadline;

 private:
  Connector& connector_;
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
      address_{false, own_.secret, listeners_.port(), listeners_.ips()},
      reserve_(open_reserve()) {
  own_.details = {plan.links, static_cast<std::uint32_t>(settings.peer_timeout.count()), listeners_.port(),
                  listeners_.ips(), std::move(plan.offer)};
  poller_.add(signal_.descriptor(), EPOLLIN, nullptr);
  for (const Listeners::Socket& listener : listeners_.sockets()) {
    poller_.add(listener.descriptor.get(), EPOLLIN, &acceptors_.emplace_back(*this, listener));
  }
}

Connector::~Connector() = default;

void Connector::dial(DialId id, wire::Address target) {
  const std::lock_guard lock(mutex_);
  commands_.emplace_back(Dial{id, std::move(target)});
  signal_.raise();
}

void Connector::forget(const wire::Identity& identity) {
  const std::lock_guard lock(mutex_);
  commands_.emplace_back(identity);
  signal_.raise();
}

void Connector::take_commands(os::Time now) {
  signal_.clear();
  std::unique_lock lock(mutex_);
  auto commands = std::exchange(commands_, {});
  lock.unlock();
  for (auto& command : commands) {
    if (const auto* identity = std::get_if<wire::Identity>(&command)) {
      connected_.erase(*identity);
      continue;
    }
    Dial& dial = dials_.emplace_back(std::get<Dial>(std::move(command)));
    dial.deadline = now + settings_.connect_timeout;
    if (!dial.target.keyed) dial.identity = wire::Identity::of(dial.target.secret);
  }
}

/// Time in which this process did not run is no fault of the other ends.
void Connector::restart_deadlines(os::Time now) {
  for (Dial& dial : dials_) dial.deadline = now + settings_.connect_timeout;
  for (Attempt& attempt : attempts_) attempt.deadline = now + settings_.connect_timeout;
}

os::Time Connector::run(os::Time now) {
  if (now - oversleep > due_) restart_deadlines(now);
  if (now >= accept_at_) set_accepting(true);
  take_commands(now);
  for (int round = 0; round < 64 && poller_.dispatch(); ++round) take_commands(now);
  os::Time next = accept_at_;
  dials_.remove_if([&](Dial& dial) {
    bool alive = false;
    try {
      alive = step(dial, now);
    } catch (...) {
      report_(DialFailed{dial.id, current_error()});
    }
    if (alive) {
      next = std::min({next, dial.next_step, dial.deadline});
    } else {
      drop_attempts(dial);
    }
    return !alive;
  });
  attempts_.remove_if([&](const Attempt& attempt) {
    if (!attempt.socket || (attempt.dial == nullptr && now >= attempt.deadline)) return true;
    if (attempt.dial == nullptr) next = std::min(next, attempt.deadline);
    return false;
  });
  due_ = std::max(next, now);
  return next;
}

/// Tries the peer's Unix sockets one by one, and then races its IP addresses. False if the dial has ended.
bool Connector::step(Dial& dial, os::Time now) {
  if (dial.identity == own_.identity) return false;
  if (dial.identity && connected_.contains(*dial.identity)) {
    // This only counts if the worker has ended that connection, and word of it is still on its way here.
    report_(DialFailed{dial.id, {Errc::peer_lost, "its connection ended just as it was reached"}});
    return false;
  }
  if (now >= dial.deadline) {
    // A Unix socket closes with its process, so one that holds our connection has a peer that is only
    // stopped.
    if (std::ranges::none_of(attempts_, [&](const Attempt& attempt) {
          return attempt.dial == &dial && attempt.local && os::is_own_user(attempt.socket.get());
        })) {
      fail_dial(dial);
      return false;
    }
    dial.deadline = now + settings_.connect_timeout;
  }
  if (dial.target.keyed && !own_.key) own_.key = load_key(settings_);
  const auto open = [&](bool local_only) {
    return std::ranges::any_of(attempts_, [&](const Attempt& attempt) {
      return attempt.dial == &dial && (attempt.local || !local_only);
    });
  };
  while (now >= dial.next_step) {
    dial.next_step = os::never;
    if (open(true) || try_local(dial)) break;
    if (dial.next_ip < dial.target.ips.size() && !(dial.again && dial.next_ip == 0)) {
      dial.next_step = now + stagger;
      try_remote(dial);
    } else if (std::exchange(dial.again, false)) {
      dial.next_local = dial.next_ip = 0;
      dial.next_step = now + retry_pause;
    } else if (!open(false)) {
      fail_dial(dial);
      return false;
    }
  }
  return true;
}

bool Connector::try_local(Dial& dial) {
  const auto names = dial.identity ? local_names(settings_, *dial.identity) : std::vector<std::string>();
  while (dial.next_local < names.size()) {
    if (os::Descriptor socket = os::connect_unix(names[dial.next_local++])) {
      attempts_.emplace_back(*this, std::move(socket), true, &dial, this_host);
      return true;
    }
    // A full queue of connections shows that the peer is here.
    const int number = errno;
    dial.again |= number == EAGAIN;
    const Error error = socket_error(number);
    // To go on would put a peer on this host on the network for good.
    if (error.code() == Errc::exhausted) throw Error(error);
    note(dial, this_host, number == ECONNREFUSED || number == ENOENT ? "it is not here" : error.what(),
         error.code());
  }
  return false;
}

void Connector::try_remote(Dial& dial) {
  const SocketAddress address{dial.target.ips[dial.next_ip++], dial.target.port};
  const auto is_open = [&](const Attempt& attempt) {
    return attempt.dial == &dial && attempt.where == address.text();
  };
  if (std::ranges::any_of(attempts_, is_open)) return;
  if (!dial.target.keyed && !settings_.allows("tcp") && !settings_.allows("ofi")) {
    note(dial, address.text(), "ruled out by FI_SENNIT_LINKS", Errc::unreachable);
  } else if (os::Descriptor socket = os::connect_tcp(address)) {
    attempts_.emplace_back(*this, std::move(socket), false, &dial, address.text());
    return;
  } else {
    const Error error = socket_error(errno);
    note(dial, address.text(), error.what(), error.code());
  }
  dial.next_step = {};
}

void Connector::note(Dial& dial, const std::string& where, const std::string& outcome, Errc code) {
  std::erase_if(dial.outcomes, [&](const auto& entry) { return entry.first == where; });
  dial.outcomes.emplace_back(where, outcome);
  if (code == Errc::version || code == Errc::denied || code == Errc::exhausted) dial.code = code;
}

void Connector::fail_dial(Dial& dial) {
  for (const Attempt& attempt : attempts_) {
    if (attempt.dial != &dial) continue;
    note(dial, attempt.where,
         fmt::format("{} after {}", attempt.connecting ? "timed out" : "connected, but no greeting",
                     format_duration(settings_.connect_timeout)),
         Errc::unreachable);
  }
  std::vector<std::string> tried;
  for (const auto& [where, outcome] : dial.outcomes) tried.push_back(fmt::format("{} ({})", where, outcome));
  const char* advice = "";
  if (dial.target.ips.empty()) {
    advice = " It has no network address: if it still runs, give both ends the same FI_SENNIT_LINKS.";
  } else if (dial.code == Errc::unreachable) {
    advice = " If it still runs, set FI_SENNIT_INTERFACES to a network that both hosts share.";
  }
  report_(DialFailed{
      dial.id, make_error(dial.code, "tried {}.{}", tried.empty() ? "nothing" : join(tried, ", "), advice)});
}

void Connector::drop_attempts(const Dial& dial) {
  for (Attempt& attempt : attempts_) {
    if (attempt.dial == &dial) attempt.leave();
  }
}

void Connector::accept(const Listeners::Socket& listener) {
  const auto strangers =
      std::ranges::count_if(attempts_, [](const Attempt& attempt) { return attempt.is_stranger(); });
  if (static_cast<std::size_t>(strangers) >= max_strangers() && !drop_stranger()) return set_accepting(false);
  try {
    if (os::Descriptor socket = os::accept_from(listener.descriptor.get())) {
      attempts_.emplace_back(*this, std::move(socket), listener.local, nullptr, "").on_ready(EPOLLIN);
      return;
    }
  } catch (const std::exception&) {
    return;  // The dialer sees the connection close, and tries again.
  }
  const int number = errno;
  if (number == EAGAIN || number == ECONNABORTED || drop_stranger()) return;
  if ((number == EMFILE || number == ENFILE) && strangers == 0) {
    // Turned away, the dialer can name the cause.
    reserve_.reset();
    const bool turned_away = static_cast<bool>(os::accept_from(listener.descriptor.get()));
    reserve_ = open_reserve();
    if (turned_away) return;
  }
  set_accepting(false);
}

/// The oldest that has not even said hello, or else the oldest that has had its time. False if there is none.
bool Connector::drop_stranger() {
  auto found = std::ranges::find_if(attempts_, [](const Attempt& attempt) {
    return attempt.is_stranger() && attempt.greeting.stage() == Stage::hello;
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
  attempt.speak();
  wire::Greeting& greeting = attempt.greeting;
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
  const wire::Identity& identity = attempt.greeting.peer();
  if (dial.identity) {
    if (*dial.identity != identity) fail(Errc::unreachable, "another endpoint answered");
    return true;
  }
  dial.identity = identity;
  report_(Identified{dial.id, identity});
  if (identity != own_.identity && !connected_.contains(identity) && !try_local(dial)) return true;
  for (Attempt& other : attempts_) {
    if (other.dial == &dial && !other.local) other.leave();
  }
  dial.next_ip = 0;
  dial.again = false;
  dial.next_step = {};
  return false;
}

void Connector::conclude(Attempt& attempt) {
  const wire::Greeting& greeting = attempt.greeting;
  if (greeting.stage() == Stage::stream) return report_(StreamOffered{greeting.token(), attempt.leave()});
  if (greeting.stage() == Stage::passed_over) {
    // The chosen connection is about to end this dial, unless the peer has yet to notice that it is dead.
    if (attempt.dial != nullptr) {
      note(*attempt.dial, attempt.where, "it still has an earlier connection", Errc::unreachable);
      attempt.dial->again = true;
      attempt.dial->next_step = os::now() + retry_pause;
    }
    attempt.leave();
    return;
  }
  const wire::Details& details = greeting.peer_details();
  if (!attempt.local) {
    // Each end's probes are the other's sign of life, so both use the shorter time.
    os::tune_tcp(attempt.socket.get(),
                 std::min(settings_.peer_timeout, std::chrono::milliseconds(details.peer_timeout_ms)));
  }
  connected_.insert(greeting.peer());
  const bool dialled = attempt.dial != nullptr;
  report_(Connected{greeting.peer(),
                    details,
                    {.socket = attempt.leave(),
                     .local = attempt.local,
                     .leader = greeting.leader(),
                     .dialled = dialled,
                     .peer_offer = details.offer}});
}

}  // namespace sennit::wireup
