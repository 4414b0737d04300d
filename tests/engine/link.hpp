// A link that takes every liberty that transport/contract/channel.hpp allows, and checks that the engine
// takes no other.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "engine/support.hpp"
#include "memory/region.hpp"
#include "transport/contract/channel.hpp"

namespace sennit::sim {

struct Task;

/// Sees one end's traffic just before the far end or the engine does.
class Tap {
 public:
  /// The task that the frame starts, if any. It travels beside the frame.
  virtual Task* on_commit(wire::Header header, Bytes body) = 0;
  virtual void on_frame(wire::Header header, Bytes body, Task* task) = 0;
  virtual void on_payload(std::size_t size) = 0;

 protected:
  ~Tap() = default;
};

/// The character of one link.
struct Manner {
  enum class Pulls { absent, work, fail, fickle };

  static Manner choose(Random& random);

  std::size_t max_body = wire::guaranteed_body;
  std::size_t eager_limit = 128 * KiB;
  std::size_t window = MiB;  ///< Bytes in flight, except that an empty link takes any frame.
  Pulls pulls = Pulls::absent;
  bool commit_is_arrival = false;
  bool lands = false;
  bool frames_payload = false;     ///< It leaves write_payload to the default.
  bool one_host = false;           ///< It passes descriptors, and has the counts of recalls.
  bool stutters = false;           ///< It sometimes refuses although there is room.
  Pulls accesses = Pulls::absent;  ///< One-sided ones, to the regions that the far end lends.
};

class End final : public transport::Channel {
 public:
  End(Random& random, const Manner& manner, Tap& tap);
  ~End() override;
  /// An end may be joined to itself.
  static void join(End& one, End& other);

  std::byte* reserve(std::size_t size) override;
  void commit(wire::Header header, bool more) override;
  std::size_t write_payload(memory::Segments segments, bool more) override;
  std::optional<transport::ExposureId> expose(const memory::Buffer& buffer, MutableBytes& ticket) override;
  void withdraw(transport::ExposureId exposure) override;
  bool pull(transport::PullId pull, Bytes ticket, const memory::Buffer& into) override;
  Start access(transport::PullId id, const transport::Access& access) override;
  void abandon(transport::PullId pull) override;
  std::optional<std::uint32_t> lend_descriptor(int descriptor) override;
  int collect_descriptor(std::uint32_t number) override;
  std::atomic<std::uint64_t>* recalls(Channel::End end) override {
    return !manner_.one_host ? nullptr : end == Channel::End::ours ? &recalls_ : &far_->recalls_;
  }
  void close() override;

  /// Delivers a frame, some payload, a part of a pull or the link's end. False if there is nothing to do.
  bool step();
  /// Breaks the link. Each direction may lose what was last in flight.
  void sever();
  /// Its process has gone.
  void vanish();

  [[nodiscard]] bool attached() const { return receiver_ != nullptr; }
  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool severed() const { return severed_; }
  [[nodiscard]] bool idle() const { return exposures_.empty() && pulls_.empty() && accesses_.empty(); }

  const memory::RegionTable* lent = nullptr;

 private:
  /// Each has an allocation of its exact size, so that AddressSanitizer sees any access beyond it.
  struct Piece {
    wire::Header header;
    std::unique_ptr<std::byte[]> body;
    Task* task = nullptr;
    std::size_t delivered = 0;
  };

  struct Pull {
    transport::PullId id;
    std::uint64_t exposure;
    memory::Buffer into;
    std::size_t copied = 0;
  };

  struct OneSided {
    transport::PullId id;
    transport::Access access;
    std::size_t copied = 0;
  };

  std::size_t room();
  void send(Piece piece);
  void deliver_frame();
  void deliver_payload();
  void advance_pull();
  bool copy(OneSided& open, std::size_t size);
  void advance_access();
  void lose_tail();

  Random& random_;
  Manner manner_;
  Tap& tap_;
  End* far_ = nullptr;
  std::deque<Piece> inbox_;
  std::size_t inbox_bytes_ = 0;
  std::unique_ptr<std::byte[]> reserved_;
  std::size_t reserved_size_ = 0;
  std::map<std::uint64_t, memory::Buffer> exposures_;
  std::uint64_t exposure_count_ = 0;
  std::vector<Pull> pulls_;
  std::vector<OneSided> accesses_;
  std::vector<int> borrowed_;
  std::atomic<std::uint64_t> recalls_{0};
  bool owes_wakeup_ = false;
  bool severed_ = false;
  bool closed_ = false;
};

/// Takes every frame and sends it nowhere.
class Drain final : public transport::Channel {
 public:
  std::byte* reserve(std::size_t /*size*/) override { return full ? nullptr : room_.data(); }
  void commit(wire::Header /*header*/, bool /*more*/) override {}
  void close() override {}

  bool full = false;

 private:
  std::array<std::byte, wire::guaranteed_body> room_;
};

}  // namespace sennit::sim
