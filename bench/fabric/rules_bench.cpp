// What each choice that is made at run time is worth: one load with the defaults, and with the choice forced.
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <optional>
#include <thread>
#include <vector>

#include "frontends/libfabric/harness.hpp"

namespace sennit::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int rounds = 31;
constexpr auto warm_up = 8ms;
constexpr auto measured = 16ms;
constexpr std::size_t KiB = 1024;

struct Row {
  const char* force;
  const char* load;
  const char* links;
  std::size_t size;
  std::size_t burst = 1;  ///< Messages before each answer. The answer to one is as large, and else empty.
  std::size_t idle_peers = 0;
  const char* idle_links = links;
  bool one_core = false;
  bool sleeps = false;
  std::chrono::microseconds thinking{};  ///< Before each answer.
  std::size_t posted = burst;            ///< Receives that are open at once.
  std::chrono::nanoseconds loop{};       ///< The program's own time after each empty poll, as MPI has.
  bool hogs = false;                     ///< A thread that only computes shares each core.
  bool pinned = true;
  /// The load is reads of the other end's region. That end computes for `thinking` between its polls.
  enum { messages, reads, served_reads } kind = messages;
};

const std::array rows{
    Row{"ring", "64 KiB stream", "shm", 64 * KiB, 16},
    Row{"attach", "64 KiB stream", "shm", 64 * KiB, 16},
    Row{"streamed", "64 KiB stream", "shm", 64 * KiB, 16},
    Row{"ring", "4 KiB stream", "shm", 4 * KiB, 64},
    Row{"streamed", "4 KiB stream", "shm", 4 * KiB, 64},
    Row{"ring", "1 MiB latency", "shm", KiB* KiB},
    Row{"attach", "1 MiB latency", "shm", KiB* KiB},
    Row{"ring", "1 MiB stream", "shm", KiB* KiB, 16},
    Row{"attach", "1 MiB stream", "shm", KiB* KiB, 16},
    Row{"no-ring-growth", "4 KiB stream, after 70 peers", "shm", 4 * KiB, 64, 70},
    Row{"no-prefetch", "8 B latency", "shm", 8},
    Row{"no-prefetch", "1 KiB latency", "shm", KiB},
    Row{"no-prefetch", "8 B stream", "shm", 8, 64},
    Row{"no-prefetch", "4 KiB latency", "shm", 4 * KiB},
    Row{"no-credit-growth", "4 KiB stream, after 70 peers", "tcp", 4 * KiB, 64, 70},
    Row{"no-sweep", "8 B latency, 70 idle peers", "shm", 8, 1, 70},
    Row{.force = "no-pausing",
        .load = "16 KiB stream, one receive open",
        .links = "shm",
        .size = 16 * KiB,
        .burst = 64,
        .posted = 1},
    Row{"no-gathering", "8 B stream", "tcp", 8, 64},
    Row{"no-burst-memory", "8 B stream", "tcp", 8, 64},
    Row{"no-landing", "1 MiB latency", "tcp", KiB* KiB},
    Row{.force = "no-landing",
        .load = "1 MiB stream on one core",
        .links = "tcp",
        .size = KiB * KiB,
        .burst = 16,
        .one_core = true},
    Row{"no-landing", "1 MiB stream", "tcp", KiB* KiB, 16},
    Row{"tcp-pacing", "1 MiB latency", "tcp", KiB* KiB},
    Row{"tcp-pacing", "4 MiB latency", "tcp", 4 * KiB* KiB},
    Row{"tcp-pacing", "1 MiB stream", "tcp", KiB* KiB, 16},
    Row{"no-direct-read", "8 B latency", "tcp", 8},
    Row{"no-resting", "8 B latency, an idle TCP peer", "shm,tcp", 8, 1, 1, "tcp"},
    Row{.force = "no-lingering",
        .load = "8 B latency, 200 ns between polls",
        .links = "shm",
        .size = 8,
        .loop = 200ns},
    Row{.force = "no-longer-spin",
        .load = "blocking, answers after 40 us",
        .links = "shm",
        .size = 8,
        .sleeps = true,
        .thinking = 40us},
    Row{.force = "no-yielding",
        .load = "8 B latency on one core",
        .links = "shm",
        .size = 8,
        .one_core = true},
    Row{.force = "no-holdout",
        .load = "8 B latency beside busy threads",
        .links = "shm",
        .size = 8,
        .hogs = true},
    Row{.force = "no-paging",
        .load = "8 B read, no attach, busy target",
        .links = "shm",
        .size = 8,
        .thinking = 2ms,
        .kind = Row::served_reads},
    Row{.force = "no-copy-thread",
        .load = "4 MiB read",
        .links = "shm",
        .size = 4 * KiB * KiB,
        .sleeps = true,
        .pinned = false,
        .kind = Row::reads},
};

/// Pins this process to the first or the last core that it may use.
void pin(bool last) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  int chosen = -1;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && (last || chosen < 0)) chosen = core;
  }
  CPU_ZERO(&cores);
  CPU_SET(chosen, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

void spin(std::chrono::nanoseconds time) {
  if (time == 0ns) return;
  for (const auto end = Clock::now() + time; Clock::now() < end;) {
  }
}

/// Computes on the core of its maker, if the row says so.
std::jthread hog(const Row& row) {
  if (!row.hogs) return {};
  return std::jthread([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
    }
  });
}

/// One end of the pair. It uses bare calls, since the harness's own would be much of what is measured.
class End {
 public:
  End(const Row& row, const Pipe& other)
      : row_(row),
        node_({.links = row.links, .wait = row.sleeps ? FI_WAIT_UNSPEC : FI_WAIT_NONE}),
        out_(pattern(row.size)),
        in_(row.size, '.') {
    for (std::size_t i = 0; i < row.idle_peers; ++i) {
      Node& idle = idle_.emplace_back(Options{.links = row.idle_links});
      idle.detach();
      idle.send(idle.insert(node_), {});
      node_.receive(FI_ADDR_UNSPEC, {});
    }
    node_.complete(row.idle_peers);
    if (row.kind != Row::messages) region_.emplace(node_, row.size, key);
    peer_ = meet(node_, other);
  }

  /// A tag of 1 ends the turn.
  void ask(std::uint64_t tag) {
    if (region_ && tag == 0) {
      check(fi_read(node_.endpoint.get(), in_.data(), in_.size(), nullptr, peer_, 0, key, nullptr),
            "fi_read");
      complete(1);
      return;
    }
    receive(1);
    send(row_.burst, row_.size, tag);
    complete(row_.burst + 1);
  }

  /// False after the last burst of a turn.
  bool answer() {
    std::uint64_t tag = 0;
    for (std::size_t got = 0; got < row_.burst; got += row_.posted) {
      receive(row_.posted);
      tag = complete(row_.posted);
    }
    spin(row_.thinking);
    send(1, row_.burst == 1 ? row_.size : 0, 0);
    complete(1);
    return tag == 0;
  }

  bool asks = false;

 private:
  static constexpr std::uint64_t key = 1;

  void receive(std::size_t count) {
    while (count-- > 0)
      check(fi_trecv(node_.endpoint.get(), in_.data(), in_.size(), nullptr, peer_, 0, 1, nullptr),
            "fi_trecv");
  }

  void send(std::size_t count, std::size_t size, std::uint64_t tag) {
    while (count-- > 0)
      check(fi_tsend(node_.endpoint.get(), out_.data(), size, nullptr, peer_, tag, nullptr), "fi_tsend");
  }

  /// Returns the last tag.
  std::uint64_t complete(std::size_t count) {
    std::array<fi_cq_tagged_entry, 64> entries;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (;;) {
      const std::size_t most = std::min(count, entries.size());
      const ssize_t taken = row_.sleeps ? fi_cq_sread(node_.queue.get(), entries.data(), most, nullptr, -1)
                                        : fi_cq_read(node_.queue.get(), entries.data(), most);
      if (taken == -FI_EAGAIN) {
        spin(row_.loop + (region_ && !asks ? row_.thinking : 0us));
        continue;
      }
      check(taken, "fi_cq_read");
      count -= taken;
      if (count == 0) return entries[taken - 1].tag;
    }
  }

  const Row& row_;
  Node node_;
  std::list<Node> idle_;
  std::optional<Region> region_;
  fi_addr_t peer_ = 0;
  std::string out_;
  std::string in_;
};

/// Two processes, which sleep between turns. Each turn ends with the microseconds for a message.
void play_pair(const Row& row, const char* force, const Pipe& parent) {
  // This choice has a setting of its own.
  force == std::string_view("tcp-pacing") ? setenv("FI_SENNIT_TCP_PACING", "on", 1)
                                          : setenv("FI_SENNIT_FORCE", force, 1);
  if (row.kind == Row::served_reads) setenv("FI_SENNIT_ATTACH", "off", 1);
  const Process other([&](const Pipe& asker) {
    if (row.pinned) pin(!row.one_core);
    End end(row, asker);
    for (;;) {
      asker.hear();
      const std::jthread rival = hog(row);
      while (end.answer()) {
      }
    }
  });
  if (row.pinned) pin(false);
  End end(row, other);
  end.asks = true;
  while (parent.hear() == "go") {
    other.say();
    const std::jthread rival = hog(row);
    const auto run = [&](Clock::duration time) {
      const auto start = Clock::now();
      double bursts = 0;
      // The clock is read seldom while bursts are short.
      for (int batch = 1; Clock::now() - start < time; batch = std::min(batch + 1, 32)) {
        for (int i = 0; i < batch; ++i) end.ask(0);
        bursts += batch;
      }
      return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / bursts;
    };
    // Beside a hog, a turn must span many time slices.
    const int stretch = row.hogs ? 6 : 1;
    const std::size_t messages = row.kind == Row::messages ? std::max<std::size_t>(row.burst, 2) : 1;
    run(stretch * warm_up);
    const double time = run(stretch * measured) / static_cast<double>(messages);
    end.ask(1);
    parent.say(std::to_string(time));
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void measure(const Row& row) {
  std::array pairs{Process([&](const Pipe& parent) { play_pair(row, "", parent); }),
                   Process([&](const Pipe& parent) { play_pair(row, row.force, parent); })};
  std::array<std::vector<double>, 2> times;
  std::vector<double> ratios;
  for (int round = 0; round < rounds; ++round) {
    for (const int turn : {round % 2, 1 - round % 2}) {
      pairs[turn].say();
      times[turn].push_back(std::stod(pairs[turn].hear()));
    }
    ratios.push_back(times[1].back() / times[0].back());
  }
  for (Process& pair : pairs) {
    pair.say("end");
    pair.succeeded();
  }
  std::printf("%-20s%-9s%-33s%10.3f%10.3f%8.2f\n", row.force, row.links, row.load, median(times[0]),
              median(times[1]), median(ratios));
  std::fflush(stdout);
}

}  // namespace
}  // namespace sennit::test

int main(int count, char** arguments) {
  using namespace sennit::test;
  try {
    find_info(make_hints({}).get());  // libfabric is slow to start, so do that once for all.
    std::printf("%-62s%10s%10s%8s\n", "us/message", "default", "forced", "ratio");
    std::fflush(stdout);
    const std::vector<std::string> wanted(arguments + 1, arguments + count);
    for (const Row& row : rows) {
      if (wanted.empty() || std::ranges::count(wanted, row.force) > 0) measure(row);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rules_bench: %s\n", error.what());
    return 1;
  }
}
