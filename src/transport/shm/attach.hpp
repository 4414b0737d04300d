// Large transfers by cross-memory attach, with both processes copying at once.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <vector>

#include "os/clock.hpp"
#include "transport/contract/channel.hpp"
#include "transport/shm/layout.hpp"

namespace sennit::transport::shm {

/// Waits while a peer's thread is `copying` and may be inside the kernel. Such a copy ends soon, even if its
/// process is being stopped, unless it waits for a page. `patience` is for a thread that seems to run on.
void await_copy(pid_t process, pid_t thread, int socket, const std::function<bool()>& copying,
                std::chrono::milliseconds patience = std::chrono::seconds(5));

class Attach {
 public:
  struct Rights {
    pid_t process = 0;    ///< The peer, in this PID namespace.
    bool ours = false;    ///< We may reach its memory.
    bool theirs = false;  ///< It may reach ours.
  };

  /// `socket` tells whether the process id still names the peer.
  Attach(Control& inbound, Control& outbound, int socket, Rights rights)
      : inbound_(inbound), outbound_(outbound), socket_(socket), rights_(rights) {}

  // As in transport::Channel.
  std::optional<transport::ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket);
  void withdraw(transport::ExposureId exposure);
  bool pull(transport::PullId id, Bytes bytes, const memory::Buffer& into);
  void abandon(transport::PullId id);

  /// One read of the peer's memory, with no grant. True if all of it came.
  bool read_now(const iovec& local, std::uint64_t remote);

  /// A process id can be reused, so a write is checked before it is made and a read before it is believed.
  /// Any thread may ask.
  [[nodiscard]] bool peer_lives() const;
  [[nodiscard]] const Rights& rights() const { return rights_; }
  [[nodiscard]] pid_t process() const { return rights_.process; }
  [[nodiscard]] bool can_pull(const memory::Buffer& into) const {
    return rights_.ours && into.placement == nullptr && into.segments.size() == 1 && into.size > 0;
  }
  [[nodiscard]] bool active() const { return exposed_ != 0 || !pulls_.empty(); }
  /// Whether advance() would do something.
  [[nodiscard]] bool has_work() const;

  struct Step {
    bool worked = false;
    std::optional<transport::PullId> ended;
    bool succeeded = false;
    std::size_t size = 0;
  };
  /// Ends one pull, or copies one chunk.
  Step advance();

 private:
  enum class Direction { read, write };

  struct Exposure {
    std::byte* address = nullptr;
    std::size_t size = 0;
    std::uint32_t generation = 0;
  };

  struct Pull {
    transport::PullId id;
    std::uint32_t grant;
    std::uint32_t generation;
    std::uint64_t source;
    std::byte* sink;
    std::size_t size;
    std::size_t chunk;
    std::uint32_t chunks;
  };

  enum class Standing { claimable, waiting, finished, failed };
  [[nodiscard]] Standing standing(const Pull& pull) const;
  std::vector<Pull>::iterator next_pull();
  bool read_chunk(const Pull& pull);
  [[nodiscard]] std::optional<std::uint32_t> grant_to_help() const;
  void write_chunk(std::uint32_t index);
  bool copy(Direction direction, Grant& grant, std::uint64_t name, iovec local, std::uint64_t remote);
  bool succeeded(Direction direction, ssize_t count, std::size_t wanted);
  void revoke(Grant& grant, std::uint64_t name);

  Control& inbound_;
  Control& outbound_;
  int socket_;
  Rights rights_;
  mutable std::atomic<os::Time> seen_alive_{};
  std::uint64_t exposed_ = 0;  ///< A bit for each of our grants that is in use.
  std::array<Exposure, grant_count> exposures_{};
  std::vector<Pull> pulls_;
  bool smallest_turn_ = false;
};

}  // namespace sennit::transport::shm
