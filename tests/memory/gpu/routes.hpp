// The ways in which two ranks can be joined, and the exchange that most cases run over them.
#pragma once

#include <net/if.h>
#include <sys/ioctl.h>

#include "memory/gpu/endpoint.hpp"
#include "memory/gpu/fixture.hpp"

namespace sennit::test::gpu {

using memory::Detour;
using memory::Path;

struct Route {
  std::string link = "shm";
  int processes = 2;
  std::string rail;
  std::vector<std::pair<std::string, std::string>> settings;
  std::function<void()> prepare;  ///< Runs in each process before its endpoints open.

  [[nodiscard]] Path best() const {
    return link == "tcp" ? Path::staged : link == "ofi" ? Path::nic : processes == 1 ? Path::copy : Path::ipc;
  }
};

inline const Route across_processes{"shm", 2};
inline const Route within_a_process{"shm", 1};
inline const Route over_tcp{"tcp", 2};

inline const Route windowed{"shm", 2, "", {}, [] { setenv("FI_HMEM_DISABLE_P2P", "1", 1); }};

inline bool loopback_is_up() {
  ifreq request{.ifr_ifrn = {"lo"}};
  const int probe = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  const bool up = ioctl(probe, SIOCGIFFLAGS, &request) == 0 && (request.ifr_flags & IFF_UP) != 0;
  close(probe);
  return up;
}

inline Route with(Route route, const std::string& setting, const std::string& value) {
  route.settings.emplace_back(setting, value);
  return route;
}

/// Runs `body` as both ranks: in two children, or in two threads of one.
inline void on_route(const Route& route, std::vector<Kind> kinds, const std::function<void(Rank&)>& body) {
  SCOPED_TRACE(route.link + " " + route.rail + " in " + std::to_string(route.processes) + " processes");
  if (route.link == "tcp" && real() && !loopback_is_up())
    GTEST_SKIP() << "its TCP part needs a loopback interface";
  std::erase(kinds, Kind::host);
  Settings settings;
  settings.set("links", route.link);
  if (loopback_is_up()) settings.set("interfaces", "lo");
  settings.rail = route.rail;
  for (const auto& [name, value] : route.settings) settings.set(name, value);
  const auto play = [&](const Partner& partner) {
    Rank rank(partner, settings);
    body(rank);
    rank.meet();
  };
  in_children(route.processes, kinds, [&](const Partner& partner) {
    if (route.prepare) route.prepare();
    if (route.processes == 2) return play(partner);
    int sockets[2];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets), 0);
    const std::jthread second(play, Partner(1, sockets[1]));
    const std::jthread first(play, Partner(0, sockets[0]));
  });
}

/// The first rank sends, writes and reads `size` bytes. Each rank checks what it gets, and that the byte on
/// either side stays. `mine` has two bytes to spare, and the second rank's is the region with the key `key`.
inline void exchange(Rank& rank, const Memory& mine, const memory::Region* descriptor, std::size_t size,
                     std::uint64_t key = 1) {
  SCOPED_TRACE(std::to_string(size) + " bytes");
  const Local local(mine.data() + 1, size, descriptor);
  const std::vector<wire::Block> remote{{key, 1, size}};
  unsigned seed = static_cast<unsigned>(size);
  const auto step = [&](bool source, const std::function<void()>& move) {
    seed += 3;
    mine.fill(source ? seed : seed + 1, size + 2);
    rank.meet();
    move();
    rank.meet();
    EXPECT_TRUE(mine.holds(seed + 1, size, 1)) << "step " << (seed - size) / 3;
    EXPECT_TRUE(source || (mine.holds(seed + 1, 1) && mine.holds(seed + size + 2, 1, size + 1)));
  };
  step(rank.first, [&] {
    rank->complete(rank.first ? rank->send(local) : rank->receive(local));
    // The bytes are there at completion, and not merely after some more progress.
    EXPECT_TRUE(mine.holds(seed + 1, size, 1));
  });
  step(rank.first, [&] {
    if (rank.first) rank->complete(rank->write(local, remote));
  });
  step(!rank.first, [&] {
    if (rank.first) rank->complete(rank->read(local, remote));
    // The target has heard of the read's end once this has reached it.
    rank->complete(rank.first ? rank->send({nullptr, 0}) : rank->receive({nullptr, 0}));
  });
}

/// Exchanges sizes from 1 B to 4 MiB, around each limit at which the path changes. A rank in device memory
/// then checks that those above `limit` took `path`.
inline void exchange_all_sizes(Rank& rank, Kind kind, int device, bool descriptors, Path path,
                               std::size_t limit = memory::small_transfer) {
  constexpr std::size_t small = memory::small_transfer;
  const Memory mine(kind, 4 * MiB + 2, device);
  const memory::Region& region = rank->expose(mine.data(), mine.size(), kind);
  EXPECT_EQ(region.placement.kind, kind);
  std::uint64_t large = 0;
  std::uint64_t all = 0;
  for (const std::size_t size : {std::size_t{1}, small - 1, small, small + 1, 128 * KiB + 1, 4 * MiB}) {
    exchange(rank, mine, descriptors ? &region : nullptr, size);
    all += 3 * size;
    large += size > limit ? 3 * size : 0;
  }
  std::uint64_t counted = 0;
  for (const Path any : memory::all_paths) counted += rank->bytes_by(any);
  // The target is not told of what a NIC reads and writes by itself, which leaves it a third.
  const bool told = rank.first || path != Path::nic;
  EXPECT_GE(counted, kind == Kind::host ? 0 : told ? all : all / 3);
  EXPECT_LE(counted, kind == Kind::host ? 0 : all);
  if (kind == Kind::host) return;
  EXPECT_GE(rank->bytes_by(path), told ? large : large / 3) << "by the path " << name(path);
}

class Passing : public EachVendor {
 protected:
  /// Moves one message from the first rank's buffer to the second's, and checks it there.
  static void pass(Rank& rank, const Memory& mine, unsigned seed) {
    mine.fill(rank.first ? seed : seed + 1, mine.size());
    const Local local(mine.data(), mine.size());
    rank->complete(rank.first ? rank->send(local) : rank->receive(local));
    EXPECT_TRUE(mine.holds(seed, mine.size()));
  }

  static Outcome try_to_pass(Rank& rank, const Local& local) {
    return rank->wait(rank.first ? rank->send(local) : rank->receive(local));
  }

  [[nodiscard]] const char* copy_call() const {
    return vendor == Kind::cuda ? "fail_cuMemcpyAsync" : "fail_hsa_amd_memory_async_copy";
  }
  [[nodiscard]] std::string map_call() const {
    return vendor == Kind::cuda ? "cuIpcOpenMemHandle_v2" : "hsa_amd_ipc_memory_attach";
  }
};

}  // namespace sennit::test::gpu
