// What the machine itself can do, with no library in the way: the bounds on every other figure.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t block = 4 << 20;
cpu_set_t allowed;

void require(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  std::_Exit(1);
}

/// Holds this thread to the first or second of the cores that the process may use.
void pin(int side) {
  cpu_set_t one;
  CPU_ZERO(&one);
  for (int core = 0; CPU_COUNT(&one) == 0; ++core) {
    if (CPU_ISSET(core, &allowed) && side-- == 0) CPU_SET(core, &one);
  }
  require(sched_setaffinity(0, sizeof one, &one) == 0, "sched_setaffinity");
}

/// Runs `step(side)` on one or two cores. Gives the seconds for a step in the best, median and worst batch.
std::array<double, 3> time_steps(int cores, int steps, const std::function<void(int)>& step) {
  const auto repeat = [&](int side) {
    pin(side);
    for (int i = 0; i < steps; ++i) step(side);
  };
  std::array<double, 21> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    std::array<std::thread, 2> threads;
    for (int side = 0; side < cores; ++side) threads[side] = std::thread(repeat, side);
    for (int side = 0; side < cores; ++side) threads[side].join();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps;
  }
  std::ranges::sort(times);
  return {times.front(), times[times.size() / 2], times.back()};
}

void show_latency(const char* what, const std::array<double, 3>& round_trip) {
  std::printf("%-44s", what);
  for (const double seconds : round_trip) std::printf("%9.3f", seconds / 2 * 1e6);
  std::puts(" us");
}

void show_speed(const char* what, const std::array<double, 3>& block_time) {
  std::printf("%-44s", what);
  for (const double seconds : block_time) std::printf("%9.1f", block / seconds / 1e9);
  std::puts(" GB/s");
}

void measure_cache_line() {
  struct alignas(128) Line {
    std::atomic<long> turn = 0;
  };
  struct alignas(128) Count {
    long turn = 0;
  };
  std::array<Line, 2> lines;
  std::array<Count, 2> counts;
  show_latency("A cache line, one way", time_steps(2, 100'000, [&](int side) {
                 const long turn = ++counts[side].turn;
                 if (side == 0) lines[0].turn.store(turn, std::memory_order_release);
                 while (lines[1 - side].turn.load(std::memory_order_acquire) != turn) {
                 }
                 if (side == 1) lines[1].turn.store(turn, std::memory_order_release);
               }));
}

void measure_copies(char* from, char* to) {
  for (const int cores : {1, 2}) {
    const std::size_t share = block / cores;
    show_speed(cores == 1 ? "memcpy of 4 MiB, one core" : "memcpy of 4 MiB, two cores",
               time_steps(cores, 100,
                          [&](int side) { std::memcpy(to + side * share, from + side * share, share); }));
    show_speed(
        cores == 1 ? "Cross-memory attach of 4 MiB, one core" : "Cross-memory attach of 4 MiB, two cores",
        time_steps(cores, 50, [&](int side) {
          const iovec local{to + side * share, share};
          const iovec remote{from + side * share, share};
          require(process_vm_readv(getpid(), &local, 1, &remote, 1, 0) > 0, "process_vm_readv");
        }));
  }
}

/// From more memory than any cache holds, as a scattered transfer reads it.
void measure_gathering(char* to) {
  constexpr std::size_t piece = 8 << 10;
  const std::vector<char> from(512 << 20, 1);
  std::vector<std::size_t> order(from.size() / piece);
  std::iota(order.begin(), order.end(), 0);
  std::size_t next = 0;
  const auto gather = [&](int /*side*/) {
    for (std::size_t at = 0; at < block; at += piece)
      std::memcpy(to + at, &from[order[next++ % order.size()] * piece], piece);
  };
  show_speed("memcpy of 8 KiB pieces, in order", time_steps(1, 50, gather));
  std::ranges::shuffle(order, std::minstd_rand());
  show_speed("memcpy of 8 KiB pieces, scattered", time_steps(1, 50, gather));
}

void measure_tcp(char* from, char* to) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  std::array<int, 2> ends{socket(AF_INET, SOCK_STREAM, 0), -1};
  require(bind(listener, name, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, name, &length) == 0 && connect(ends[0], name, length) == 0 &&
              (ends[1] = accept(listener, nullptr, nullptr)) >= 0,
          "connecting on loopback");
  const int on = 1;
  for (const int end : ends) setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);

  const auto move = [&](int side, bool sending, std::size_t size) {
    for (std::size_t done = 0; done < size;) {
      const ssize_t moved = sending ? send(ends[side], from + done, size - done, MSG_DONTWAIT)
                                    : recv(ends[side], to + done, size - done, MSG_DONTWAIT);
      require(moved > 0 || errno == EAGAIN, "TCP");
      done += std::max<ssize_t>(moved, 0);
    }
  };
  show_latency("TCP, 8 B one way, polling", time_steps(2, 3000, [&](int side) {
                 move(side, side == 0, 8);
                 move(side, side == 1, 8);
               }));
  show_speed("TCP, a stream of 4 MiB blocks",
             time_steps(2, 50, [&](int side) { move(side, side == 0, block); }));
}

}  // namespace

int main() {
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < 2) {
    std::fputs("floors: it needs two cores\n", stderr);
    return 1;
  }
  std::vector<char> from(block, 1);
  std::vector<char> to(block, 2);
  std::printf("%-44s%9s%9s%9s\n", "", "best", "median", "worst");
  measure_cache_line();
  measure_copies(from.data(), to.data());
  measure_gathering(to.data());
  measure_tcp(from.data(), to.data());
}
