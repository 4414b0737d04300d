// What this end knows of one peer's regions.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "transport/ofi/lanes.hpp"

namespace sennit::transport::ofi {

/// Memory of the peer's that our NICs can reach.
struct Window {
  enum class State : std::uint8_t { asked, open, refused, ended };

  State state = State::asked;
  Lease lease;
  os::Time ask_again;  ///< After a refusal.
};

class Leases {
 public:
  explicit Leases(Messenger& messenger) : messenger_(messenger) {}

  /// Asks the peer if need be.
  const std::shared_ptr<Window>& window(std::uint64_t key);
  /// Null if it has not been asked.
  [[nodiscard]] const Window* find(std::uint64_t key) const;
  /// False the first time that a key is named. A lease costs the peer a registration, which one small access
  /// does not repay.
  bool seen_before(std::uint64_t key);

  void on_lease(const Lease& lease);
  /// The peer will be asked again.
  void end(std::uint64_t key);
  void end(const Window& window);
  void end_all();

 private:
  Messenger& messenger_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Window>> windows_;
  std::unordered_set<std::uint64_t> seen_;
  std::size_t next_sweep_ = 0;
};

}  // namespace sennit::transport::ofi
