// What a thousand peers cost, and how soon a death is noticed.
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <list>
#include <stdexcept>
#include <thread>
#include <vector>

#include "frontends/libfabric/harness.hpp"

namespace sennit::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr unsigned crowds = 20;
constexpr unsigned crowd_size = 50;
constexpr unsigned senders = crowds * crowd_size;
/// More than the largest ring holds, so that every page that a peer can touch is counted.
constexpr unsigned messages_each = 640;
constexpr std::size_t message_size = 1000;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// It counts the shared pages that this process has touched in full.
double resident_kibibytes() {
  double total = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * getpagesize() / 1024;
}

/// Bare reads of the queue, since the harness's own would be much of what is measured.
void wait_for(Node& node, std::size_t count) {
  std::array<fi_cq_tagged_entry, 64> entries;
  while (count > 0) {
    const ssize_t taken = fi_cq_read(node.queue.get(), entries.data(), std::min(count, entries.size()));
    if (taken == -FI_EAGAIN) continue;
    check(taken, "fi_cq_read");
    count -= taken;
  }
}

void pin_to(int nth) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && nth-- != 0) CPU_CLR(core, &allowed);
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
}

struct Pattern {
  const char* name;
  std::size_t size;
  unsigned window;  ///< The messages sent before each answer.
  unsigned steps;
};
constexpr std::array patterns{Pattern{"latency_8B", 8, 1, 2000}, Pattern{"stream_8B", 8, 64, 100},
                              Pattern{"stream_4K", 4 << 10, 64, 30}, Pattern{"stream_64K", 64 << 10, 16, 20},
                              Pattern{"stream_1M", 1 << 20, 4, 10}};
constexpr unsigned rounds = 31;

double run_pattern(Node& node, fi_addr_t peer, const Pattern& pattern, bool sends) {
  static std::string bytes(4 << 20, '.');
  const auto move = [&](bool outward, std::size_t size, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
      char* buffer = &bytes[i * size];
      check(outward ? fi_tsend(node.endpoint.get(), buffer, size, nullptr, peer, 1, nullptr)
                    : fi_trecv(node.endpoint.get(), buffer, size, nullptr, peer, 1, 0, nullptr),
            "posting");
    }
    wait_for(node, count);
  };
  Clock::time_point start;
  for (unsigned step = 0; step <= pattern.steps; ++step) {
    if (step == 1) start = Clock::now();
    move(sends, pattern.size, pattern.window);
    move(!sends, 8, 1);
  }
  return seconds_since(start) / pattern.steps / (pattern.window == 1 ? 2 : pattern.window);
}

/// Both ends call it. Its two pairs take turns, and it gives their times for each round.
std::array<std::vector<double>, 2> take_turns(const std::array<std::pair<Node*, fi_addr_t>, 2>& pairs,
                                              const Pattern& pattern, bool sends) {
  std::array<std::vector<double>, 2> times;
  for (unsigned turn = 0; turn < 2 * rounds; ++turn) {
    const unsigned which = (turn + turn / 2) % 2;
    times[which].push_back(run_pattern(*pairs[which].first, pairs[which].second, pattern, sends));
  }
  return times;
}

void send_as_a_crowd(const Options& options, const Pipe& parent) {
  const std::string address = parent.hear();
  const std::string bytes = pattern(message_size);
  const Node warm_up(options);
  const double before = resident_kibibytes();
  std::list<Node> nodes;
  for (unsigned i = 0; i < crowd_size; ++i) {
    Node& node = nodes.emplace_back(options);
    node.detach();
    const fi_addr_t hub = node.insert(address);
    for (unsigned sent = 0; sent < messages_each; ++sent) {
      node.send(hub, bytes);
      if (sent % 16 == 15) wait_for(node, 16);
    }
  }
  parent.say(std::to_string((resident_kibibytes() - before) / crowd_size));
  pause();
}

void many(const Options& options) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  std::list<Process> crowd;
  for (unsigned i = 0; i < crowds; ++i)
    crowd.emplace_back([&](const Pipe& parent) { send_as_a_crowd(options, parent); });
  const Process partner([&](const Pipe& parent) {
    Node first(options);
    Node second(options);
    const std::array pairs{std::pair{&first, meet(first, parent)}, std::pair{&second, meet(second, parent)}};
    pin_to(1);
    for (const Pattern& pattern : patterns) take_turns(pairs, pattern, true);
    parent.hear();
  });

  Node hub(options);
  std::string room(message_size, '.');
  const double before = resident_kibibytes();
  const Clock::time_point start = Clock::now();
  for (const Process& process : crowd) process.say(hub.address());
  for (unsigned received = 0; received < senders * messages_each; received += 64) {
    for (unsigned i = 0; i < 64; ++i) hub.receive(FI_ADDR_UNSPEC, room);
    wait_for(hub, 64);
  }
  if (room != pattern(message_size)) throw std::runtime_error("wrong data");
  std::printf("%u endpoints sent %u messages of %zu bytes each in %.1f s\n", senders, messages_each,
              message_size, seconds_since(start));
  std::printf("the receiver grew by %.1f KiB for each\n", (resident_kibibytes() - before) / senders);
  std::vector<double> own;
  for (const Process& process : crowd) own.push_back(std::stod(process.hear()));
  std::printf("a whole sending endpoint, with its thread, domain and queue, takes %.1f KiB\n\n", median(own));

  // The busy peer comes last, when the others have taken the best rings.
  Node alone(options);
  const std::array pairs{std::pair{&alone, meet(alone, partner)}, std::pair{&hub, meet(hub, partner)}};
  pin_to(0);
  std::printf("%-14s%10s%18s%8s\n", "us/message", "alone", "1,000 idle peers", "ratio");
  for (const Pattern& pattern : patterns) {
    const auto [lone, crowded] = take_turns(pairs, pattern, false);
    std::vector<double> ratios;
    for (unsigned round = 0; round < rounds; ++round) ratios.push_back(crowded[round] / lone[round]);
    std::printf("%-14s%10.3f%18.3f%8.2f\n", pattern.name, median(lone) * 1e6, median(crowded) * 1e6,
                median(ratios));
  }
}

/// The seconds from SIGKILL to the error of a directed receive.
double time_a_death(const Options& options, const Process& victim, bool sleeps, unsigned trial) {
  Node node(options);
  victim.say();
  const fi_addr_t peer = meet(node, victim);
  node.receive(peer, {});
  node.complete();
  node.receive(peer, {});
  // Each trial meets the endpoint's periodic checks at another phase.
  for (const auto end = Clock::now() + 13ms * trial; Clock::now() < end;) node.poll();
  const Clock::time_point killed = Clock::now();
  kill(victim.id(), SIGKILL);
  fi_cq_tagged_entry entry{};
  if (sleeps) fi_cq_sread(node.queue.get(), &entry, 1, nullptr, patience_ms);
  if (node.next().err != FI_ECONNRESET) throw std::runtime_error("the receive did not fail");
  return seconds_since(killed);
}

void death() {
  constexpr unsigned trials = 9;
  std::printf("%-18s%10s%10s\n", "ms after SIGKILL", "median", "worst");
  for (const char* link : {"shm", "tcp", "ofi"}) {
    const Options options{.links = link, .wait = FI_WAIT_UNSPEC};
    if (options.links == "ofi") setenv("FI_SENNIT_RAIL", "tcp", 0);
    for (const bool sleeps : {false, true}) {
      std::vector<double> times;
      for (unsigned trial = 0; trial < trials; ++trial) {
        const Process victim([&](const Pipe& parent) {
          parent.hear();
          Node node(options);
          node.send(meet(node, parent), {});
          pause();
        });
        times.push_back(time_a_death(options, victim, sleeps, trial));
      }
      std::printf("%s, %-13s%10.1f%10.1f\n", link, sleeps ? "asleep" : "polling", median(times) * 1e3,
                  std::ranges::max(times) * 1e3);
    }
  }
}

}  // namespace
}  // namespace sennit::test

int main(int count, char** arguments) try {
  using namespace sennit::test;
  const std::vector<std::string> words(arguments + 1, arguments + count);
  find_info(make_hints({}).get());  // libfabric is slow to start, so do that once for all processes.
  if (words.size() == 2 && words[0] == "many") {
    many({.links = words[1]});
  } else if (words.size() == 1 && words[0] == "death") {
    death();
  } else {
    std::fputs("usage: load_bench many LINK | death\n", stderr);
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "load_bench: %s\n", error.what());
  return 1;
}
