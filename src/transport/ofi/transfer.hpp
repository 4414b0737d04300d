// One pull or access, on its way through the NICs.
#pragma once

#include "transport/contract/channel.hpp"
#include "transport/ofi/leases.hpp"

namespace sennit::transport::ofi {

/// What the transfers with one peer work with.
struct Means {
  Nics& nics;
  Lanes& lanes;
  Leases& leases;
  Messenger& messenger;
  const memory::RegionTable* regions;
};

class Transfer final : public Errand, public ListHook<> {
 public:
  enum class State : std::uint8_t {
    asking,  ///< For the leases, or a new ticket.
    moving,
    posted,  ///< Only completions are missing.
    broken,  ///< By something that a new start may mend.
    failed,
  };

  void start(const Access& access);
  /// False if the ticket is malformed, or is too small.
  bool start(Bytes ticket, const memory::Buffer& into);
  /// False unless it has asked for this ticket.
  bool renew(Bytes ticket);
  /// Posts what the NICs have room for.
  void feed(const Means& means);
  void fail() { state_ = State::failed; }
  /// Lets go of all that it holds. It has no posts.
  void clear();

  [[nodiscard]] bool ended() const {
    return posts.empty() && (state_ == State::posted || state_ == State::failed);
  }
  /// For one that has ended. It makes a GPU see what was read.
  [[nodiscard]] bool succeeded() const;
  /// Small transfers pass those that are not.
  [[nodiscard]] bool small() const { return access_.total <= 256 * KiB; }
  /// Whether a post has ended since still_since() was last called.
  [[nodiscard]] bool moved() const { return moved_; }
  /// Since when it has had posts of which none has ended, as far as these calls have seen.
  os::Time still_since(os::Time now);

  transport::PullId id{};
  std::uint32_t slot = 0;
  Transfer* next_free = nullptr;

 private:
  /// The next bytes of the remote side.
  struct Span {
    const Window* window;
    std::uint64_t offset;
    std::uint64_t size;
  };
  /// How the present window and extent are joined over one lane.
  struct Stripe {
    Lane* lane;
    std::size_t way;
    Region* local;  ///< Null if it needs no registration.
  };
  /// What has to be read on one opening of a lane: a pull's guard word before its data, or a byte behind
  /// writes.
  struct Check {
    Lane* lane;
    Token token;
    Place place;
    bool posted = false;
    bool passed = false;
  };
  struct Position {
    std::size_t index = 0;
    std::size_t offset = 0;
  };

  void on_done(const Post& post, bool succeeded, std::uint64_t word) override;
  void rewind();
  void let_go();
  void restart(const Means& means);
  void resolve(Leases& leases);
  [[nodiscard]] MutableBytes next_local() const;
  void skip_empty();
  [[nodiscard]] bool aimed() const;
  void aim(const Means& means);
  Region* register_local(Nic& nic, MutableBytes bytes);
  Stripe* idlest();
  bool admitted(const Stripe& stripe);
  bool post_batch(const Stripe& stripe);
  void note_write(const Stripe& stripe, Place last_byte);
  bool post_checks();

  Access access_;
  std::uint64_t serial_ = 0;   ///< Of a pull's exposure; 0 in an access.
  std::vector<Place> guards_;  ///< Of a pull, for each way.
  std::vector<std::shared_ptr<Window>> windows_;
  std::vector<Span> spans_;

  std::uint32_t guard_slot_ = 0;
  State state_ = State::failed;
  unsigned starts_ = 1;
  bool moved_ = false;
  os::Time still_since_ = os::never;
  Position local_;
  Position remote_;
  std::size_t unposted_ = 0;

  const Window* window_ = nullptr;
  Extent extent_;
  std::vector<Stripe> stripes_;
  std::size_t first_check_ = 0;  ///< Of the present window's writes.
  std::vector<Check> checks_;
  std::vector<std::shared_ptr<Region>> held_;
  std::vector<memory::Placement> devices_;
};

}  // namespace sennit::transport::ofi
