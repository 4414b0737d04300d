// What carries one peer's packets: a pair of NICs, or the socket until a pair works again.
//
//   either end   -- detour -->    both move to the socket, and send again what was not confirmed
//   leader       -- propose -->   follower, for one pair of NICs after another
//                <-- accept --
//                -- a probe over the NICs, and one back --
//                -- resume -->    both move to those NICs
#pragma once

#include "transport/ofi/flow.hpp"
#include "transport/ofi/lanes.hpp"
#include "transport/ofi/record_socket.hpp"

namespace sennit::transport::ofi {

class Failover {
 public:
  struct Terms {
    bool leader;
    Token token;  ///< Ours.
  };
  /// The flow starts on `carrier`, which it owns.
  Failover(Nics& nics, RecordSocket& socket, Flow& flow, Lanes& lanes, Terms terms, Nic& nic,
           NicCarrier& carrier)
      : nics_(nics),
        socket_(socket),
        flow_(flow),
        lanes_(lanes),
        terms_(terms),
        nic_(&nic),
        carrier_(&carrier) {}

  /// Null while the socket stands in.
  [[nodiscard]] const NicCarrier* carrier() const { return carrier_; }
  /// The one in use, or the last.
  [[nodiscard]] Nic& nic() const { return *nic_; }
  /// For people: what has happened to the path. It is empty if nothing has.
  [[nodiscard]] const std::string& story() const { return story_; }

  /// Moves to the socket, unless it is there.
  void detour(std::string_view reason);
  /// False if the record is not for it.
  bool on_record(const Record& record);
  void on_probe(std::uint32_t trial);
  /// While the socket stands in.
  void advance(os::Time now);

 private:
  struct Trial {
    Nic* nic = nullptr;
    std::unique_ptr<NicCarrier> carrier;
    os::Time deadline = os::never;  ///< The leader's. A follower that computes may accept at any time.
    os::Time next_probe = os::never;
    bool heard = false;
  };

  /// How often all NICs have been tried.
  [[nodiscard]] unsigned rounds() const;
  Nic* usable(std::size_t number);
  void propose();
  void on_proposal(const Record& record);
  void on_accept(const Record& record);
  void resume();
  void give_up_trial(std::string_view reason);

  Nics& nics_;
  RecordSocket& socket_;
  Flow& flow_;
  Lanes& lanes_;
  const Terms terms_;
  Nic* nic_;
  NicCarrier* carrier_;
  std::string story_;
  std::size_t cause_size_ = 0;  ///< The part of the story that stays while the socket stands in.

  std::optional<Trial> trial_;
  std::uint32_t trial_number_ = 0;
  std::uint32_t attempts_ = 0;  ///< Since a path last held for long.
  os::Time next_trial_;
  os::Time resumed_;
};

}  // namespace sennit::transport::ofi
