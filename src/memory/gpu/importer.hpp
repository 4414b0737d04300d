// The sink's end of tickets: an endpoint's mappings of one peer's device memory.
#pragma once

#include <functional>
#include <list>

#include "memory/gpu/atlas.hpp"
#include "memory/gpu/batches.hpp"
#include "memory/gpu/ticket.hpp"

namespace sennit::memory {

class Mapping;

/// Takes the descriptor that the source lent under a number. Negative if there is none.
using Collect = std::function<int(std::uint32_t loan)>;

/// One share, as one context reads it.
struct Import {
  Import(ShareId id, const Placement& by);
  ~Import();

  const ShareId share;
  const Placement reader;
  bool asked = false;   ///< Its layout is on the way, or is yet to be asked for.
  LayoutHeader layout;  ///< Its `first` is the next extent to map.
  std::unique_ptr<Mapping> unfinished;
  unsigned fruitless = 0;  ///< Layouts in a row that brought no extent.

  // These need lock_pulls(), since another endpoint may find that the memory has been freed.
  std::unique_ptr<Mapping> mapping;
  std::optional<Allocation> mapped;
  ProcessToken owner{};

  /// Kept for a while, since asking the driver is slow and mostly gets the same answer.
  Detour refusal = Detour::none;
  std::string detail;
  unsigned refusals = 0;
  unsigned uses_to_retry = 0;
};

/// A mapping lasts until its owner recalls it or ends.
class Importer {
 public:
  using Key = std::pair<ShareId, void*>;  ///< With the reading context.

  explicit Importer(Batches& batches) : batches_(batches) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  /// Under lock_pulls(). The result is mapped, or has a refusal, or else its layout is wanted.
  Import& use(ShareId share, const Placement& reader);
  /// Maps by the layout in a ticket, if that is needed.
  void offer(Bytes layout, const Placement& reader);

  struct Wanted {
    ShareId share;
    std::uint32_t first;
  };
  /// The layout to ask for now. One is asked for at a time, so that few descriptors are ever in flight.
  std::optional<Wanted> next();
  /// The answer. True if the share is now mapped or refused. Throws if the peer breaks the format.
  bool take(Bytes layout, const Collect& collect);
  /// Whether its layout is still to come.
  [[nodiscard]] bool awaits(Key key) const {
    const auto found = imports_.find(key);
    return found != imports_.end() && found->second.asked;
  }
  void drop(ShareId share) noexcept;

  std::optional<ProcessToken> process;  ///< Known from the peer's first ticket.

 private:
  Import& find(ShareId share, const Placement& reader);
  bool map(Import& import, Bytes layout, const Collect& collect);

  Batches& batches_;
  std::map<Key, Import> imports_;
  std::list<Key> wanted_;
  bool asking_ = false;  ///< For the first of `wanted_`.
  std::string hung_;     ///< Why the driver is not asked about this peer's memory any more.
};

[[noreturn]] void fail_as_malformed();

/// Takes a value from the front of a ticket or a layout.
template <typename Value>
Value take_from(Bytes& bytes) {
  if (bytes.size() < sizeof(Value)) fail_as_malformed();
  const auto value = load<Value>(bytes.data());
  bytes = bytes.subspan(sizeof(Value));
  return value;
}

}  // namespace sennit::memory
