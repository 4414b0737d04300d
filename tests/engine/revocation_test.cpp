// Every mover keeps the promise of Mover::revoke, at every step of a transfer: once an operation has ended,
// nothing writes to its buffer, and no peer gets later contents of it as a success.
#include <gtest/gtest.h>

#include "engine/duo.hpp"
#include "memory/gpu/support.hpp"

namespace sennit::sim {
namespace {

using engine::Direction;
using test::gpu::Kind;
using test::gpu::Memory;

constexpr std::size_t moved_size = 1200 * KiB;
enum Seed : unsigned { sent = 1, unsent, later };

struct Way {
  const char* name;
  Manner manner;
  bool device = false;
  bool mapped = false;
};

constexpr Manner narrow{.window = 200 * KiB};
const std::array ways{
    Way{"eager", {.eager_limit = 2 * MiB, .window = 200 * KiB}},
    Way{"stream", narrow},
    Way{"pull", {.window = 200 * KiB, .pulls = Manner::Pulls::work}},
    Way{"one_sided", {.window = 200 * KiB, .accesses = Manner::Pulls::work}},
    Way{"staged", narrow, true},
    Way{"device_copy", {.window = 200 * KiB, .one_host = true}, true},
    Way{"mapped", {.window = 200 * KiB, .one_host = true}, false, true},
};

/// What takes a buffer back. The first four end an operation of the near end's; the others close the far
/// end's region.
enum class Revocation { send, receive, write, read, give_back, written_region, read_region };

class Scene {
 public:
  Scene(const Way& way, Revocation revocation, std::uint64_t seed)
      : revocation_(revocation),
        near_(kind_of(way), moved_size),
        far_(kind_of(way), moved_size),
        duo_(seed, way.manner, {.locate = way.device, .staging_size = 4 * MiB}) {
    if (way.mapped) shared_.emplace(moved_size);
    std::byte* memory = shared_ ? shared_->data() : far_.data();
    region_ = {
        1, memory, moved_size, 0, 3, memory::place_region(memory, moved_size), shared_ ? &*shared_ : nullptr};
    duo_.far.regions.add(region_);
    remote_ = duo_.attach(region_);
    duo_.settle();
    EXPECT_EQ(bool(remote_->mapping), way.mapped);
    near_.fill(near_is_source() ? sent : unsent, moved_size);
    fill_far(near_is_source() ? unsent : sent);
    post();
  }

  /// False if the transfer had ended before it could be revoked.
  bool revoke_after(unsigned steps) {
    for (; steps > 0; --steps) duo_.step();
    const bool open = duo_.near.completions.empty();
    const bool closes = revocation_ >= Revocation::written_region;
    if (closes) {
      duo_.close(region_);
      fill_far(later);
    } else {
      revocation_ == Revocation::give_back ? duo_.near.engine.receiver().give_back(id_)
                                           : duo_.near.engine.operations().abort(id_);
      duo_.near.engine.receiver().restore_aside();
      EXPECT_EQ(duo_.near.completions.size(), 1U) << "it did not end at once";
      near_.fill(later, moved_size);
    }
    duo_.settle();
    EXPECT_TRUE(closes ? far_holds(later) : near_.holds(later, moved_size)) << "its buffer was written";
    EXPECT_EQ(duo_.near.completions.size(), 1U);
    check_the_other_end(open);
    return open;
  }

 private:
  static Kind kind_of(const Way& way) { return way.device ? test::gpu::vendors().front() : Kind::host; }

  [[nodiscard]] bool near_is_source() const {
    return revocation_ == Revocation::send || revocation_ == Revocation::write ||
           revocation_ == Revocation::written_region;
  }

  void fill_far(Seed seed) {
    if (!shared_) return far_.fill(seed, moved_size);
    std::ranges::copy(test::gpu::pattern(seed, moved_size), shared_->data());
  }

  [[nodiscard]] bool far_holds(Seed seed) const {
    if (!shared_) return far_.holds(seed, moved_size);
    return std::memcmp(test::gpu::pattern(seed, moved_size).data(), shared_->data(), moved_size) == 0;
  }

  void post() {
    const iovec ours{near_.data(), moved_size};
    const iovec theirs{far_.data(), moved_size};
    const engine::Request request{
        .peer = &duo_.to_far, .segments = {&ours, 1}, .size = moved_size, .id = &id_};
    const engine::Request other{.peer = &duo_.to_near, .segments = {&theirs, 1}, .size = moved_size};
    if (revocation_ == Revocation::send) {
      duo_.far.engine.receiver().receive(other);
      duo_.near.engine.sender().send(request);
    } else if (revocation_ == Revocation::receive || revocation_ == Revocation::give_back) {
      duo_.near.engine.receiver().receive(request);
      duo_.far.engine.sender().send(other);
    } else {
      duo_.near.engine.access().transfer(
          near_is_source() ? Direction::write : Direction::read, request,
          engine::BlockList{{near_.data(), moved_size}, &remote_, 1, {}, {}, {.first = moved_size}}, nullptr);
    }
  }

  void check_the_other_end(bool was_open) {
    const auto succeeded = [](const FrontEnd& side) { return side.completions.at(0).error == Errc::ok; };
    if ((revocation_ == Revocation::send && succeeded(duo_.far)) ||
        (revocation_ == Revocation::write && (duo_.far.accesses > 0 || succeeded(duo_.near)))) {
      EXPECT_TRUE(far_holds(sent)) << "later contents were taken as a success";
    } else if (revocation_ == Revocation::read_region && succeeded(duo_.near)) {
      EXPECT_TRUE(near_.holds(sent, moved_size)) << "later contents were taken as a success";
    } else if (revocation_ == Revocation::give_back && was_open) {
      const iovec again{near_.data(), moved_size};
      duo_.near.engine.receiver().receive({.segments = {&again, 1}, .size = moved_size});
      duo_.settle();
      EXPECT_EQ(duo_.near.completions.at(1).error, Errc::ok);
      EXPECT_TRUE(near_.holds(sent, moved_size)) << "the next receive did not get the message";
    }
  }

  Revocation revocation_;
  Memory near_;
  Memory far_;
  std::optional<memory::SharedRegion> shared_;
  memory::Region region_;
  Duo duo_;
  std::shared_ptr<engine::RemoteRegion> remote_;
  engine::OperationId id_{};
};

class Movers : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(Each, Movers, testing::Range(std::size_t{0}, ways.size()),
                         [](const auto& info) { return ways.at(info.param).name; });

TEST_P(Movers, GiveABufferBackAtAnyStep) {
  const Way& way = ways.at(GetParam());
  if (way.device && test::gpu::vendors().empty()) GTEST_SKIP() << "this build has no GPU's headers";
  if (way.device) test::gpu::start(test::gpu::vendors().front());
  memory::discover_devices();
  for (int kind = 0; kind <= static_cast<int>(Revocation::read_region); ++kind) {
    const auto revocation = static_cast<Revocation>(kind);
    const bool message = revocation <= Revocation::receive || revocation == Revocation::give_back;
    if ((way.mapped || way.manner.accesses != Manner::Pulls::absent) && message) continue;
    // A device takes its time, so the steps grow apart.
    unsigned steps = 0;
    for (bool open = true; open && !HasFailure(); steps += 1 + steps / 6) {
      SCOPED_TRACE(fmt::format("revocation {} after {} steps", kind, steps));
      open = Scene(way, revocation, steps).revoke_after(steps);
    }
    EXPECT_GT(steps, 1U) << "revocation " << kind << " never found the transfer open";
  }
  EXPECT_EQ(failure(), "");
}

}  // namespace
}  // namespace sennit::sim
