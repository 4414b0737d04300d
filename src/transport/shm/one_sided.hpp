// Reads and writes of a peer's registered host memory by cross-memory attach, with no help from the peer.
//
// The visitor reads the region's listing from the owner's memory. Before each copy it announces the ranges,
// and then checks that the owner has closed nothing since it read the listing. An owner that closes a region
// counts that, turns the announced addresses to null, and waits for a copy that is already in the kernel.
#pragma once

#include <deque>
#include <unordered_map>

#include "memory/region.hpp"
#include "memory/shared_job.hpp"
#include "transport/shm/attach.hpp"

namespace sennit::transport::shm {

/// The owner's side. When it returns, the peer touches no region that is no longer listed.
void recall_regions(Control& inbound, Control& outbound, pid_t process, int socket);

/// The visitor's side.
class OneSided {
 public:
  OneSided(Control& inbound, Control& outbound, const Attach& attach, memory::CopyThread& helper)
      : inbound_(inbound), outbound_(outbound), attach_(attach), helper_(helper) {}
  ~OneSided() { abandon_all(); }

  // As in transport::Channel.
  transport::Channel::Start access(transport::PullId id, const Access& access);
  /// Within the call. False if it is long, or has failed.
  bool copy_block(bool writes, const wire::Block& block, memory::Segments local);
  /// False if it knows no such access.
  bool abandon(transport::PullId id);
  void abandon_all();

  [[nodiscard]] bool active() const { return !jobs_.empty(); }
  /// Ends one access, or copies one chunk.
  Attach::Step advance();

 private:
  /// A listing, and the count of closings at which it was last seen.
  struct Window {
    memory::Listing listing;
    std::atomic<std::uint64_t> seen_at;
  };
  /// What one system call copies. It lies in one region.
  struct Chunk {
    Window* window;
    std::size_t first;
    std::size_t count;
    memory::Cursor local;
  };
  class Job;
  using End = memory::SharedJob::End;

  [[nodiscard]] std::optional<memory::Listing> look_up(std::uint64_t key) const;
  const std::shared_ptr<Window>* window_for(std::uint64_t key);
  bool plan(Job& job, const Access& access);
  bool copy(bool writes, Window& window, std::span<const iovec> remote, memory::Cursor local, End end) const;

  Control& inbound_;
  Control& outbound_;
  const Attach& attach_;
  memory::CopyThread& helper_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Window>> windows_;
  std::deque<std::shared_ptr<Job>> jobs_;  ///< The large accesses. A small one is done within its call.
};

}  // namespace sennit::transport::shm
