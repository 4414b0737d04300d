#include <sched.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "cli/bench.hpp"

namespace sennit::cli::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Data = std::vector<std::byte>;

constexpr std::uint8_t order_version = 1;
enum Tag : std::uint64_t { order_tag = 1, answer_tag, data_tag };
enum class Step : std::uint8_t { begin, batch, check, end };

/// What the client asks of the server. Each gets one answer.
struct Order {
  std::uint8_t version = order_version;
  Step step = Step::end;
  Test test = Test::latency;
  std::uint8_t allocated = 0;
  std::uint8_t apart = 0;  ///< Both ends are on one host, and each keeps to a core of its own.
  std::array<std::uint8_t, 3> unused{};
  std::uint64_t size = 0;  ///< The bytes of the server's memory.
  std::uint64_t count = 0;
};

/// Requests that each end keeps open in a stream.
constexpr std::size_t window = 64;
constexpr int batches = 9;

void finish(Request request) {
  if (const Result<Status> result = request.wait(); !result) throw Error(result.error());
}

bool sends_messages(Test test) { return test <= Test::bandwidth; }

/// A period of 251 tells neighbouring blocks of any power of two apart.
std::byte expected_at(std::uint64_t offset) { return static_cast<std::byte>(offset % 251 + 1); }

const Data& periods() {
  static const Data bytes = [] {
    Data made(std::size_t{251} * 256);
    for (std::size_t i = 0; i < made.size(); ++i) made[i] = expected_at(i);
    return made;
  }();
  return bytes;
}

void fill(Buffer buffer) {
  for (std::size_t at = 0; at < buffer.size(); at += periods().size())
    std::memcpy(&buffer[at], periods().data(), std::min(periods().size(), buffer.size() - at));
}

/// Whether the bytes are those that fill() puts at that offset.
bool holds_pattern(ConstBuffer bytes, std::uint64_t offset = 0) {
  const std::size_t step = periods().size() - 251;
  for (std::size_t at = 0; at < bytes.size(); at += step) {
    if (std::memcmp(&bytes[at], &periods()[offset % 251], std::min(step, bytes.size() - at)) != 0)
      return false;
  }
  return true;
}

/// Holds this thread to the first or last core that it may use. The scheduler can otherwise leave two
/// processes that wake each other on one core for longer than a measurement takes.
class Pinning {
 public:
  explicit Pinning(bool last) {
    if (sched_getaffinity(0, sizeof before_, &before_) != 0) return;
    int chosen = -1;
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &before_) && (last || chosen < 0)) chosen = core;
    }
    cpu_set_t one{};
    CPU_SET(chosen, &one);
    sched_setaffinity(0, sizeof one, &one);
  }
  Pinning(const Pinning&) = delete;
  Pinning& operator=(const Pinning&) = delete;
  ~Pinning() { sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

/// Messages go through the C interface, which lets a program reuse its requests.
class Messages {
 public:
  explicit Messages(const Peer& peer) : endpoint_(peer.endpoint()), peer_(peer.get()) {
    for (sennit_request& request : requests_) request.struct_size = sizeof request;
  }
  Messages(const Messages&) = delete;
  Messages& operator=(const Messages&) = delete;
  ~Messages() {
    for (sennit_request& request : requests_) sennit_release(&request);
  }

  // These two first wait for the request that was posted a window ago.
  void send(ConstBuffer bytes) {
    if (sennit_try_send(endpoint_, peer_, bytes.data(), bytes.size(), data_tag) == SENNIT_OK) return;
    check(sennit_send(endpoint_, peer_, bytes.data(), bytes.size(), data_tag, next()));
  }
  void receive(Buffer into) {
    check(sennit_recv(endpoint_, peer_, into.data(), into.size(), data_tag, 0, next()));
  }

  void finish_all() {
    while (finished_ < posted_) finish_oldest();
    finished_ = posted_ = 0;
  }

 private:
  static void check(sennit_status status) {
    if (status != SENNIT_OK) throw Error(static_cast<Errc>(status), sennit_last_error());
  }
  void finish_oldest() { check(sennit_wait(&requests_[finished_++ % window], SENNIT_FOREVER)); }
  sennit_request* next() {
    if (posted_ - finished_ == window) finish_oldest();
    return &requests_[posted_++ % window];
  }

  sennit_endpoint* endpoint_;
  sennit_peer* peer_;
  std::array<sennit_request, window> requests_{};
  std::uint64_t posted_ = 0;
  std::uint64_t finished_ = 0;
};

Status ask(const Peer& server, const Order& order) {
  finish(server.send(bytes_of(order), order_tag));
  return server.recv_message({answer_tag}).wait().value();
}

class Client {
 public:
  Client(Peer server, const Case& chosen, bool same_host)
      : server_(std::move(server)),
        case_(chosen),
        local_(chosen.size * chosen.blocks),
        echo_(chosen.test == Test::latency ? chosen.size : 0) {
    // A mapped transfer is the work of this process alone, which may use a second core for it.
    if (same_host && !case_.allocated) pinning_.emplace(false);
    if (case_.test != Test::read && case_.test != Test::scatter) fill(local_);
    const Status answer = ask(server_, order(Step::begin));
    if (!sends_messages(case_.test)) remote_ = server_.attach(answer.bytes()).value();
    std::mt19937_64 random(case_.blocks);
    for (std::vector<std::uint64_t>* offsets : {&local_offsets_, &remote_offsets_}) {
      for (std::uint64_t i = 0; i < case_.blocks; ++i) offsets->push_back(i * case_.size);
      std::ranges::shuffle(*offsets, random);
    }
  }

  /// The seconds for each of `count` operations.
  double batch(std::uint64_t count) {
    if (sends_messages(case_.test)) ask(server_, order(Step::batch, count));
    const Clock::time_point start = Clock::now();
    run(count);
    return Seconds(Clock::now() - start).count() /
           static_cast<double>(case_.test == Test::latency ? 2 * count : count);
  }

  void check() {
    bool intact = ask(server_, order(Step::check)).text() == "intact" && holds_pattern(echo_);
    for (std::uint64_t i = 0; i < case_.blocks; ++i)
      intact &= holds_pattern(std::span(local_).subspan(local_offsets_[i], case_.size), remote_offsets_[i]);
    if (!intact) fail(Errc::protocol, "the bytes that arrived are not those that were sent");
  }

 private:
  [[nodiscard]] Order order(Step step, std::uint64_t count = 0) const {
    return {.step = step,
            .test = case_.test,
            .allocated = static_cast<std::uint8_t>(case_.allocated),
            .apart = static_cast<std::uint8_t>(pinning_.has_value()),
            .size = local_.size(),
            .count = count};
  }

  void run(std::uint64_t count) {
    Messages messages(server_);
    if (case_.test == Test::latency) {
      for (std::uint64_t i = 0; i < count; ++i) {
        messages.send(local_);
        messages.receive(echo_);
        messages.finish_all();
      }
    } else if (sends_messages(case_.test)) {
      for (std::uint64_t i = 0; i < count; ++i) messages.send(local_);
      messages.receive({});
      messages.finish_all();
    } else {
      const Blocks blocks{local_offsets_, remote_offsets_, case_.size};
      for (std::uint64_t i = 0; i < count; ++i)
        finish(case_.test == Test::write ? remote_.write(local_, blocks) : remote_.read(local_, blocks));
    }
  }

  Peer server_;
  Case case_;
  Data local_;
  Data echo_;
  std::optional<Pinning> pinning_;
  Remote remote_;
  std::vector<std::uint64_t> local_offsets_;
  std::vector<std::uint64_t> remote_offsets_;
};

void run_batch(const Peer& client, const Order& order, Buffer memory) {
  Messages messages(client);
  for (std::uint64_t i = 0; i < order.count; ++i) {
    messages.receive(memory);
    if (order.test != Test::latency) continue;
    messages.finish_all();
    messages.send(memory);
    messages.finish_all();
  }
  messages.finish_all();
  if (order.test != Test::latency) messages.send({});
  messages.finish_all();
}

}  // namespace

Measurement measure(const Peer& server, const Case& chosen, Timeout duration, bool same_host) {
  Client client(server, chosen, same_host);
  const double goal = Seconds(duration).count() / batches / (chosen.test == Test::latency ? 2 : 1);
  // The batches that find the count also warm both ends up.
  std::uint64_t count = 1;
  double each = client.batch(count);
  while (each * static_cast<double>(count) < goal / 4) each = client.batch(count *= 4);
  count = std::max<std::uint64_t>(1, static_cast<std::uint64_t>(goal / each));
  std::vector<double> times;
  const Clock::time_point end = Clock::now() + duration;
  while (times.size() < 3 || Clock::now() < end) times.push_back(client.batch(count));
  client.check();
  std::ranges::sort(times);
  const double mean = std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
  return {times[times.size() / 2], mean, count * times.size()};
}

void dismiss(const Peer& server) { ask(server, {}); }

void serve(const Endpoint& endpoint) {
  Data ordinary;
  Region region;
  std::optional<Pinning> pinning;
  Status got = endpoint.recv_message({order_tag}).wait().value();
  const Peer client = got.source;
  for (;; got = client.recv_message({order_tag}).wait().value()) {
    if (got.size != sizeof(Order) || load<Order>(got.data.get()).version != order_version)
      fail(Errc::version, "the client is another release of Sennit. Run the same one at both ends.");
    const auto order = load<Order>(got.data.get());
    ConstBuffer answer;
    if (order.step == Step::begin) {
      pinning.reset();
      if (order.apart != 0) pinning.emplace(true);
      region = {};
      ordinary = Data(order.allocated != 0 ? 0 : order.size);
      region =
          (order.allocated != 0 ? endpoint.allocate(order.size) : endpoint.register_memory(ordinary)).value();
      if (order.test == Test::read || order.test == Test::scatter) fill(region.bytes());
      answer = region.handle();
    } else if (order.step == Step::check && holds_pattern(region.bytes())) {
      answer = std::string_view("intact");
    }
    finish(client.send(answer, answer_tag));
    if (order.step == Step::batch) run_batch(client, order, region.bytes());
    if (order.step == Step::end) return;
  }
}

}  // namespace sennit::cli::bench
