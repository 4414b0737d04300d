#include "cli/doctor_trials.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <numeric>
#include <thread>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "os/poller.hpp"

namespace sennit::cli {
namespace {

using namespace std::chrono_literals;

/// The tags spell "doctor" and a version. The echoing end opens with the handle of its memory.
constexpr std::uint64_t opening_tag = 0x646f63746f720100;
constexpr std::uint64_t echo_tag = opening_tag + 1;
constexpr std::uint64_t closing_tag = opening_tag + 2;
constexpr std::size_t bulk_size = 4 * MiB;
constexpr auto step_patience = 20s;

Status finish(Request request, const char* step) {
  Result<Status> result = request.wait(step_patience);
  if (result.code() == Errc::timed_out) {
    fail(Errc::timed_out, "{} took over {}. Look for a firewall or an MTU that drops large packets.", step,
         format_duration(step_patience));
  }
  return std::move(result).value();
}

struct Room {
  Room(const Endpoint& endpoint, Memory kind)
      : ordinary(kind ? 0 : bulk_size),
        region((kind ? endpoint.allocate(bulk_size, {*kind}) : endpoint.register_memory(ordinary)).value()) {}

  std::vector<std::byte> ordinary;
  Region region;
};

/// The shortest of several round trips, in seconds.
double time_echoes(const Peer& peer, Buffer out, Buffer in, unsigned most, const char* step) {
  os::Clock::duration best = step_patience;
  const os::Time end = os::now() + 200ms;
  for (unsigned count = 0; count < most && (count < 2 || os::now() < end); ++count) {
    const os::Time start = os::now();
    Request reception = peer.recv(in, {echo_tag});
    finish(peer.send(out, echo_tag), step);
    finish(std::move(reception), step);
    best = std::min(best, os::now() - start);
  }
  return std::chrono::duration<double>(best).count();
}

}  // namespace

Probe::Probe(const std::function<void(const Answer&)>& body) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    os::throw_errno("open a socket");
  socket_ = os::Descriptor::try_open([&] { return ends[0]; });
  (void)std::fflush(nullptr);
  process_ = fork();
  if (process_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const auto say = [&](Errc code, const std::string& text) {
      const std::string message = static_cast<char>(code) + text;
      send(ends[1], message.data(), message.size(), MSG_NOSIGNAL);
    };
    try {
      body([&](const std::string& text) { say(Errc::ok, text); });
    } catch (...) {
      const Error error = current_error();
      say(error.code(), error.what());
    }
    _exit(0);
  }
  const int number = errno;
  close(ends[1]);
  if (process_ < 0) throw os::system_error("start a process", number);
}

Probe::~Probe() {
  if (process_ <= 0) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

std::string Probe::next(std::chrono::milliseconds patience) {
  std::array<pollfd, 1> ready{{{socket_.get(), POLLIN}}};
  os::sleep_on(ready, os::now() + patience);
  if (ready[0].revents == 0)
    fail(Errc::timed_out, "the trial gave no answer in {}", format_duration(patience));
  std::string message(16 * KiB, 0);
  const ssize_t size = recv(socket_.get(), message.data(), message.size(), 0);
  if (size <= 0) {
    int status = 0;
    waitpid(std::exchange(process_, 0), &status, 0);
    fail(Errc::system, "the trial's process ended: {}",
         WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited");
  }
  message.resize(static_cast<std::size_t>(size));
  if (message[0] != 0) throw Error(static_cast<Errc>(message[0]), message.substr(1));
  return message.substr(1);
}

Path echo(const Endpoint& endpoint, Memory kind) {
  const Room room(endpoint, kind);
  const Region& memory = room.region;
  std::vector<Peer> peers;
  while ((peers = endpoint.peers()).empty()) {
    if (!endpoint.progress()) std::this_thread::sleep_for(5ms);
  }
  const Peer& peer = peers.front();
  finish(peer.send(memory.handle(), opening_tag), "the first message");
  for (;;) {
    const Status status = peer.recv(memory.bytes()).wait().value();
    if (status.tag == closing_tag) return peer.path();
    finish(peer.send(memory.bytes().first(status.size), status.tag), "an echo");
  }
}

Trial run_trial(const Endpoint& endpoint, const std::string& address, Memory kind) {
  const Room source(endpoint, kind);
  const Room sink(endpoint, kind);
  const Region& out = source.region;
  const Region& in = sink.region;
  const Peer self = endpoint.connect(endpoint.address()).value();
  // A message to oneself is a copy between any two kinds of memory.
  const auto copy = [&](Buffer to, ConstBuffer from) {
    Request reception = self.recv(to);
    finish(self.send(from), "a copy");
    finish(std::move(reception), "a copy");
  };
  std::vector<std::uint64_t> sent(bulk_size / sizeof(std::uint64_t));
  std::iota(sent.begin(), sent.end(), opening_tag);
  copy(out.bytes(), sent);

  Trial trial;
  const Peer peer = address.empty() ? self : endpoint.connect(address).value();
  if (!address.empty()) {
    const Result<Status> opening = peer.recv_message({opening_tag}).wait(5s);
    if (opening.code() == Errc::timed_out) {
      fail(Errc::unreachable,
           "a Sennit endpoint answered over {}, but it is no waiting doctor. Run `sennit doctor --listen` "
           "there, "
           "and pass the address that it prints.",
           peer.path().link);
    }
    trial.mapped = peer.attach(opening->bytes()).value().mapped();
  }
  const double trips = address.empty() ? 1 : 2;
  trial.latency_us =
      time_echoes(peer, out.bytes().first(8), in.bytes().first(8), 1000, "a small message") / trips * 1e6;
  trial.gigabytes_per_s =
      trips * bulk_size / time_echoes(peer, out.bytes(), in.bytes(), 5, "a large message") / 1e9;
  trial.path = peer.path();
  trial.statistics = peer.statistics();
  if (!address.empty()) finish(peer.send({}, closing_tag), "the last message");

  std::vector<std::uint64_t> received(sent.size());
  copy(received, in.bytes());
  if (received != sent) fail(Errc::protocol, "the bytes came back changed over {}", trial.path.link);
  return trial;
}

}  // namespace sennit::cli
