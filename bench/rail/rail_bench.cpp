// What Sennit costs on top of a lower provider: the same calls through the ofi link and directly, in turns.
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "frontends/libfabric/harness.hpp"

namespace sennit::test {
namespace {

constexpr int warm_up = 2;
constexpr int rounds = 31;
constexpr std::size_t large = 4 << 20;
constexpr int window = 8;

/// One end of one stack. It reads the queue itself, since the harness's waits would be much of the time.
class Side {
 public:
  Side(const Options& options, const Pipe& pipe) : node_(options), peer_(meet(node_, pipe)) {}

  [[nodiscard]] const char* provider() const { return node_.info->fabric_attr->prov_name; }

  void ping_pong(bool leads, int trips) {
    for (int trip = 0; trip < trips; ++trip) {
      receive(&word_, sizeof word_);
      if (leads) inject();
      await(1);
      if (!leads) inject();
    }
  }

  void stream(bool leads, std::string& bytes, int windows) {
    for (int count = 0; count < windows; ++count) {
      if (leads) receive(&word_, sizeof word_);
      for (int message = 0; message < window; ++message) {
        if (leads) {
          post([&] { return fi_send(node_.endpoint.get(), bytes.data(), large, nullptr, peer_, nullptr); });
        } else {
          receive(bytes.data(), large);
        }
      }
      await(leads ? window + 1 : window);
      if (!leads) inject();
    }
  }

 private:
  template <typename Call>
  void post(Call&& call) {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) poll();
    check(result, "posting");
  }

  void inject() {
    const std::uint64_t word = 1;
    post([&] { return fi_inject(node_.endpoint.get(), &word, sizeof word, peer_); });
  }

  void receive(void* room, std::size_t size) {
    post([&] { return fi_recv(node_.endpoint.get(), room, size, nullptr, FI_ADDR_UNSPEC, nullptr); });
  }

  void poll() {
    std::array<fi_cq_entry, 16> entries;
    const ssize_t count = fi_cq_read(node_.queue.get(), entries.data(), entries.size());
    if (count == -FI_EAGAIN) return;
    check(count, "fi_cq_read");
    completed_ += count;
  }

  void await(std::size_t count) {
    while (completed_ < count) poll();
    completed_ -= count;
  }

  Node node_;
  fi_addr_t peer_;
  std::uint64_t word_ = 0;
  std::size_t completed_ = 0;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void pin(int rank) {
  cpu_set_t processors;
  sched_getaffinity(0, sizeof processors, &processors);
  if (CPU_COUNT(&processors) < 2) throw std::runtime_error("it needs two processors");
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &processors) && rank-- != 0) CPU_CLR(processor, &processors);
  }
  sched_setaffinity(0, sizeof processors, &processors);
}

struct Figures {
  std::array<std::vector<double>, 2> seconds;  ///< Direct, and through Sennit.

  [[nodiscard]] double ratio() const {
    std::vector<double> ratios;
    for (std::size_t round = 0; round < seconds[0].size(); ++round)
      ratios.push_back(seconds[1][round] / seconds[0][round]);
    return median(ratios);
  }
};

void play(bool leads, const std::string& rail, const Pipe& pipe) {
  pin(leads ? 0 : 1);
  Side direct({.provider = rail, .links = "ofi", .caps = FI_MSG, .format = FI_CQ_FORMAT_CONTEXT}, pipe);
  Side sennit({.links = "ofi", .caps = FI_MSG, .format = FI_CQ_FORMAT_CONTEXT}, pipe);
  std::string bytes = pattern(large);

  const auto measure = [&](int messages, const auto& batch) {
    Figures figures;
    for (int round = -warm_up; round < rounds; ++round) {
      for (const int stack : {round & 1, ~round & 1}) {
        Side& side = stack == 0 ? direct : sennit;
        side.ping_pong(leads, 10);
        const auto start = std::chrono::steady_clock::now();
        batch(side);
        const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
        if (round >= 0) figures.seconds[stack].push_back(time.count() / messages);
      }
    }
    return figures;
  };
  const Figures latency = measure(2 * 2000, [&](Side& side) { side.ping_pong(leads, 2000); });
  const Figures stream = measure(4 * window, [&](Side& side) { side.stream(leads, bytes, 4); });
  pipe.say();
  pipe.hear();
  if (!leads) return;

  std::printf("libfabric %u.%u%9s%12s%12s%8s\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()), "",
              direct.provider(), "sennit", "ratio");
  std::printf("%-22s%12.2f%12.2f%8.2f\n", "8 B latency, us", median(latency.seconds[0]) * 1e6,
              median(latency.seconds[1]) * 1e6, latency.ratio());
  std::printf("%-22s%12.2f%12.2f%8.2f\n", "4 MiB stream, GB/s", large / median(stream.seconds[0]) / 1e9,
              large / median(stream.seconds[1]) / 1e9, 1 / stream.ratio());
}

}  // namespace
}  // namespace sennit::test

int main(int count, char** arguments) {
  using namespace sennit::test;
  if (count != 2) {
    std::fputs("usage: rail_bench PROVIDER (one that needs no registration, such as tcp)\n", stderr);
    return 2;
  }
  try {
    setenv("FI_SENNIT_RAIL", arguments[1], 1);
    Process follower([&](const Pipe& parent) { play(false, arguments[1], parent); });
    play(true, arguments[1], follower);
    return follower.succeeded() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rail_bench: %s\n", error.what());
    return 1;
  }
}
