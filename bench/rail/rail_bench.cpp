// What Sennit costs on top of a lower provider: the same calls through the ofi link and directly, in turns.
#include <sched.h>
#include <sennit/sennit.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "frontends/libfabric/harness.hpp"

namespace sennit::test {
namespace {

constexpr int warm_up = 2;
constexpr int rounds = 31;
constexpr std::size_t large = 4 << 20;
constexpr int window = 8;
constexpr std::size_t page = 8 << 10;
constexpr std::size_t page_count = 20'000;
/// Of the provider's own reads and writes. More gains nothing.
constexpr std::size_t depth = 256;

/// A pool at each end, of which a transfer moves half, in a random order.
struct Pages {
  Pages() : memory(pattern(2 * page_count * page)), local(2 * page_count) {
    std::iota(local.begin(), local.end(), 0);
    remote = local;
    std::ranges::shuffle(local, std::mt19937(1));
    std::ranges::shuffle(remote, std::mt19937(2));
  }

  std::string memory;
  std::vector<std::uint64_t> local;
  std::vector<std::uint64_t> remote;
};

/// One end of one stack. It reads the queue itself, since the harness's waits would be much of the time.
class Side {
 public:
  Side(const Options& options, const Pipe& pipe, Pages& pages)
      : node_(options), peer_(meet(node_, pipe)), pages_(pages) {
    fid_mr* region = nullptr;
    check(fi_mr_reg(node_.domain.get(), pages.memory.data(), pages.memory.size(), remote_access, 0, key, 0,
                    &region, nullptr),
          "fi_mr_reg");
    region_.reset(region);
  }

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

  void read_words(bool leads, int count) {
    for (int done = 0; leads && done < count; ++done) {
      post([&] {
        return fi_read(node_.endpoint.get(), &word_, sizeof word_, nullptr, peer_, 0, key, nullptr);
      });
      await(1);
    }
    ping_pong(leads, 1);
  }

  /// As a program must if it wants to tell the target afterwards, it waits until writes have landed.
  void scatter(bool leads, bool writes) {
    for (std::size_t i = 0; leads && i < page_count; ++i) {
      if (i >= depth) await(1);
      const iovec local{&pages_.memory[pages_.local[i] * page], page};
      const fi_rma_iov remote{pages_.remote[i] * page, page, key};
      const fi_msg_rma call{&local, nullptr, 1, peer_, &remote, 1, nullptr, 0};
      post([&] {
        return writes ? fi_writemsg(node_.endpoint.get(), &call, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                      : fi_readmsg(node_.endpoint.get(), &call, FI_COMPLETION);
      });
    }
    if (leads) await(depth);
    ping_pong(leads, 1);
  }

 private:
  static constexpr std::uint64_t key = 1;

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
  Pages& pages_;
  Owned<fid_mr> region_;
  std::uint64_t word_ = 0;
  std::size_t completed_ = 0;
};

/// The same pages as one list, through the C interface.
class ListSide {
 public:
  ListSide(bool leads, const Pipe& pipe, Pages& pages) : pages_(pages) {
    const std::array<const char*, 3> settings{"links", "ofi", nullptr};
    const sennit_options options{
        .struct_size = sizeof options, .flags = SENNIT_MANUAL_PROGRESS, .settings = settings.data()};
    require(sennit_open(&options, &endpoint_));
    require(sennit_register(endpoint_, pages.memory.data(), pages.memory.size(), 0, &region_));
    sennit_region_info info{.struct_size = sizeof info};
    require(sennit_region_query(region_, &info));
    pipe.say(sennit_address(endpoint_));
    const std::string address = pipe.hear();
    pipe.say({static_cast<const char*>(info.handle), info.handle_size});
    const std::string handle = pipe.hear();
    if (!leads) return;
    require(sennit_connect(endpoint_, address.c_str(), SENNIT_FOREVER, &request_));
    require(sennit_wait(&request_, SENNIT_FOREVER));
    require(sennit_attach(endpoint_, request_.peer, handle.data(), handle.size(), SENNIT_FOREVER, &remote_));
  }
  ListSide(const ListSide&) = delete;
  ListSide& operator=(const ListSide&) = delete;
  ~ListSide() {
    sennit_release(&request_);
    sennit_remote_free(remote_);
    sennit_region_free(region_);
    sennit_endpoint_free(endpoint_);
  }

  void scatter(bool leads, bool writes) {
    const sennit_blocks list{sizeof list,
                             pages_.memory.data(),
                             pages_.memory.size(),
                             remote_,
                             page_count,
                             {pages_.local.data(), 0, page},
                             {pages_.remote.data(), 0, page},
                             {.first = page}};
    const sennit_notice notice{};
    require(leads ? sennit_move(writes ? SENNIT_WRITE : SENNIT_READ, &list, 1, &notice, &request_)
                  : sennit_recv_notification(endpoint_, nullptr, 0, 0, &request_));
    while (sennit_test(&request_) == SENNIT_PENDING) sennit_progress(endpoint_);
    require(request_.status);
  }

 private:
  static void require(sennit_status status) {
    if (status != SENNIT_OK) throw std::runtime_error(sennit_last_error());
  }

  Pages& pages_;
  sennit_endpoint* endpoint_ = nullptr;
  sennit_region* region_ = nullptr;
  sennit_remote* remote_ = nullptr;
  sennit_request request_ = SENNIT_REQUEST_INIT;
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
  Pages pages;
  Side direct({.provider = rail, .links = "ofi", .caps = FI_MSG | FI_RMA, .format = FI_CQ_FORMAT_CONTEXT},
              pipe, pages);
  Side sennit({.links = "ofi", .caps = FI_MSG | FI_RMA, .format = FI_CQ_FORMAT_CONTEXT}, pipe, pages);
  ListSide lists(leads, pipe, pages);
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
  const Figures word = measure(2000, [&](Side& side) { side.read_words(leads, 2000); });
  const auto scatter = [&](bool writes) {
    return measure(page_count, [&](Side& side) {
      &side == &direct ? side.scatter(leads, writes) : lists.scatter(leads, writes);
    });
  };
  const Figures reads = scatter(false);
  const Figures writes = scatter(true);
  pipe.say();
  pipe.hear();
  if (!leads) return;

  std::printf("libfabric %u.%u%9s%12s%12s%8s\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()), "",
              direct.provider(), "sennit", "ratio");
  const auto print_time = [](const char* name, const Figures& figures) {
    std::printf("%-22s%12.2f%12.2f%8.2f\n", name, median(figures.seconds[0]) * 1e6,
                median(figures.seconds[1]) * 1e6, figures.ratio());
  };
  const auto print_speed = [](const char* name, const Figures& figures, double size) {
    std::printf("%-22s%12.2f%12.2f%8.2f\n", name, size / median(figures.seconds[0]) / 1e9,
                size / median(figures.seconds[1]) / 1e9, 1 / figures.ratio());
  };
  print_time("8 B latency, us", latency);
  print_speed("4 MiB stream, GB/s", stream, large);
  print_time("8 B read, us", word);
  print_speed("8 KiB reads, GB/s", reads, page);
  print_speed("8 KiB writes, GB/s", writes, page);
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
