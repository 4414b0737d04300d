// Measurements of the provider that MPI would hide: matching, flow control, batched writes and idle waits.
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "frontends/libfabric/harness.hpp"

namespace sennit::test {
namespace {

double now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// One bare read of the queue, since the harness's own would be much of what is measured.
std::size_t drain(Node& node) {
  std::array<fi_cq_tagged_entry, 64> entries;
  const ssize_t count = fi_cq_read(node.queue.get(), entries.data(), entries.size());
  if (count == -FI_EAGAIN) return 0;
  check(count, "fi_cq_read");
  return count;
}

/// An endpoint that keeps `depth` entries waiting, and sends to itself so that no link adds to the time.
class Matcher {
 public:
  Matcher(std::size_t depth, bool unexpected, bool any_source)
      : self_(node_.insert(node_)),
        source_(any_source ? FI_ADDR_UNSPEC : self_),
        depth_(depth),
        unexpected_(unexpected) {
    for (std::uint64_t tag = 0; tag < depth; ++tag) unexpected ? send(tag) : receive(tag);
  }

  /// Matches random entries, replacing each. Gives the seconds for one send, receive and completion.
  double time_matches() {
    constexpr int count = 50'000;
    const double start = now();
    for (int i = 0; i < count; ++i) {
      const std::uint64_t tag = random_() % depth_;
      unexpected_ ? receive(tag) : send(tag);
      while (drain(node_) == 0) {
      }
      unexpected_ ? send(tag) : receive(tag);
    }
    return (now() - start) / count;
  }

 private:
  void send(std::uint64_t tag) {
    node_.post([this, tag] { return fi_tinject(node_.endpoint.get(), &tag, sizeof tag, self_, tag); });
  }

  // Both MPIs ignore a protocol bit in every receive.
  void receive(std::uint64_t tag) {
    check(fi_trecv(node_.endpoint.get(), &room_, sizeof room_, nullptr, source_, tag, 1UL << 40, nullptr),
          "fi_trecv");
  }

  std::uint64_t room_ = 0;
  Node node_;
  fi_addr_t self_, source_;
  std::size_t depth_;
  bool unexpected_;
  std::minstd_rand random_;
};

void match() {
  std::printf("%-28s%10s%10s%8s\n", "ns/match among", "100", "50,000", "ratio");
  for (const bool unexpected : {false, true}) {
    for (const bool any_source : {false, true}) {
      Matcher shallow(100, unexpected, any_source);
      Matcher deep(50'000, unexpected, any_source);
      std::vector<double> few;
      std::vector<double> many;
      for (int round = 0; round < 11; ++round) {
        few.push_back(shallow.time_matches());
        many.push_back(deep.time_matches());
      }
      std::printf("%-12s%-16s%10.0f%10.0f%8.2f\n", unexpected ? "unexpected," : "posted,",
                  any_source ? "any source" : "one source", median(few) * 1e9, median(many) * 1e9,
                  median(many) / median(few));
    }
  }
}

double resident_mebibytes(pid_t process) {
  double total = 0;
  double resident = 0;
  std::ifstream("/proc/" + std::to_string(process) + "/statm") >> total >> resident;
  return resident * getpagesize() / (1 << 20);
}

/// A process that exposes a region under key 1, posts nothing, and polls until it is killed.
Process passive_peer(const Options& options, std::size_t region_size) {
  return Process([&](const Pipe& parent) {
    Node node(options);
    const Region region(node, region_size, 1);
    meet(node, parent);
    for (;;) drain(node);
  });
}

/// Sends until the provider has refused for half a second, or for four seconds in all.
void flood_with(const Options& options, std::size_t size) {
  const Process receiver = passive_peer(options, 0);
  const std::string bytes = pattern(size);
  Node node(options);
  const fi_addr_t peer = meet(node, receiver);
  const std::array before{resident_mebibytes(getpid()), resident_mebibytes(receiver.id())};
  std::size_t accepted = 0;
  const double start = now();
  for (double last = start; now() < std::min(last + 0.5, start + 4); drain(node)) {
    const ssize_t result =
        size <= node.info->tx_attr->inject_size
            ? fi_tinject(node.endpoint.get(), bytes.data(), size, peer, accepted)
            : fi_tsend(node.endpoint.get(), bytes.data(), size, nullptr, peer, accepted, nullptr);
    if (result == -FI_EAGAIN) continue;
    check(result, "sending");
    ++accepted;
    last = now();
  }
  std::printf("%10zu%12zu%14.1f%14.1f\n", size, accepted, resident_mebibytes(getpid()) - before[0],
              resident_mebibytes(receiver.id()) - before[1]);
}

void flood(const Options& options) {
  std::printf("%10s%12s%14s%14s\n", "bytes", "accepted", "sender MiB", "receiver MiB");
  for (const std::size_t size : {8, 1 << 10, 4 << 10, 16 << 10, 1 << 20}) {
    // A new process each time, so that memory freed by an earlier flood cannot hide growth.
    if (!Process([&](const Pipe&) { flood_with(options, size); }).succeeded())
      throw std::runtime_error("a flood failed");
  }
}

void scatter(const Options& options) {
  constexpr std::size_t block = 8 << 10;
  constexpr std::size_t count = 20'000;
  const Process target = passive_peer(options, block * count);
  const std::string bytes = pattern(block * count);
  Node node(options);
  const fi_addr_t peer = meet(node, target);
  const auto time_writes = [&](std::span<const std::size_t> blocks, std::size_t size) {
    const double start = now();
    std::size_t completed = 0;
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const iovec local{const_cast<char*>(&bytes[blocks[i] * size]), size};
      const fi_rma_iov remote{blocks[blocks.size() - 1 - i] * size, size, 1};
      const fi_msg_rma message{&local, nullptr, 1, peer, &remote, 1};
      const std::uint64_t flags =
          FI_COMPLETION | FI_DELIVERY_COMPLETE | (i + 1 < blocks.size() ? FI_MORE : 0);
      ssize_t result = 0;
      while ((result = fi_writemsg(node.endpoint.get(), &message, flags)) == -FI_EAGAIN)
        completed += drain(node);
      check(result, "fi_writemsg");
    }
    while (completed < blocks.size()) completed += drain(node);
    return now() - start;
  };
  std::vector<std::size_t> shuffled(count);
  std::iota(shuffled.begin(), shuffled.end(), 0);
  std::ranges::shuffle(shuffled, std::minstd_rand());
  std::vector<double> whole;
  std::vector<double> pieces;
  for (int round = 0; round < 15; ++round) {
    whole.push_back(time_writes(std::array{0UL}, bytes.size()));
    pieces.push_back(time_writes(shuffled, block));
  }
  std::printf("one block %.1f ms, 20,000 scattered blocks %.1f ms, ratio %.2f\n", median(whole) * 1e3,
              median(pieces) * 1e3, median(pieces) / median(whole));
}

void idle(Options options) {
  constexpr int wait_ms = 2000;
  options.wait = FI_WAIT_FD;
  options.counted = FI_RECV;
  std::printf("%-20s%14s%14s%14s\n", "% of a core", "fi_cq_sread", "fi_cntr_wait", "descriptor");
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    options.progress = progress;
    const Process other([&](const Pipe& parent) {
      Node node(options);
      node.send(meet(node, parent), {});
      node.complete();
      parent.hear();
    });
    Node node(options);
    node.receive(meet(node, other), {});
    node.complete();
    fi_cq_tagged_entry entry{};
    fid* queue = &node.queue->fid;
    pollfd waited{-1, POLLIN, 0};
    check(fi_control(queue, FI_GETWAIT, &waited.fd), "FI_GETWAIT");
    const std::array<std::function<void()>, 3> waits{
        [&] { fi_cq_sread(node.queue.get(), &entry, 1, nullptr, wait_ms); },
        [&] { fi_cntr_wait(node.counter.get(), 2, wait_ms); },
        [&] {
          for (const double end = now() + wait_ms / 1e3; now() < end; drain(node)) {
            if (fi_trywait(node.fabric.get(), &queue, 1) == 0) poll(&waited, 1, wait_ms);
          }
        }};
    std::printf("%-20s", progress == FI_PROGRESS_AUTO ? "automatic progress" : "manual progress");
    for (const auto& wait : waits) {
      const std::array start{now(CLOCK_PROCESS_CPUTIME_ID), now()};
      wait();
      std::printf("%14.3f", 100 * (now(CLOCK_PROCESS_CPUTIME_ID) - start[0]) / (now() - start[1]));
    }
    std::puts("");
  }
}

/// False if the words name no measurement.
bool run(const std::vector<std::string>& words) {
  const std::string part = words.empty() ? "" : words[0];
  if (words.size() != (part == "match" ? 1 : 2)) return false;
  if (part == "match") {
    match();
  } else if (part == "flood") {
    flood({.links = words[1]});
  } else if (part == "scatter") {
    scatter({.links = words[1]});
  } else if (part == "idle") {
    idle({.links = words[1]});
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace sennit::test

int main(int count, char** arguments) {
  try {
    if (sennit::test::run({arguments + 1, arguments + count})) return 0;
    std::fputs("usage: fabric_bench match | flood LINK | scatter LINK | idle LINK\n", stderr);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fabric_bench: %s\n", error.what());
    return 1;
  }
}
