// How a communicator, a rank and a tag become a peer and Sennit's 64-bit tag:
//
//   bit 63    a message of the component's own: a receipt, a chunk of a stream, or a copy
//   bit 62    a synchronous send that wants a receipt, or that receipt
//   bit 61    the context is a session's, which the launcher has numbered
//   bit 60    the terms of a partitioned send; with bit 63, a partition, whose number is below
//   59 to 32  the context
//   31 to 0   the tag. Collectives use negative ones, which MPI_ANY_TAG does not match.
#pragma once

#include <memory>
#include <vector>

#include "openmpi/network.hpp"

namespace sennit::openmpi {

constexpr std::uint64_t own_bit = 1ULL << 63;
constexpr std::uint64_t receipt_bit = 1ULL << 62;
constexpr std::uint64_t session_bit = 1ULL << 61;
constexpr std::uint64_t partition_bit = 1ULL << 60;
/// With a number below it, the tag of a receipt. Its message has that as its value.
constexpr std::uint64_t numbered_receipt = own_bit | 1ULL << 32;
constexpr std::uint32_t max_context = (1U << 28) - 1;

class Collectives;
class Request;

/// What a receive or probe asks for.
struct Pattern {
  sennit_peer* peer;
  std::uint64_t tag;
  std::uint64_t ignore;
};

/// Every call needs the lock.
class Communicator {
 public:
  static int add(ompi_communicator_t* comm);
  static int remove(ompi_communicator_t* comm);
  static Communicator& of(const ompi_communicator_t* comm) {
    return *reinterpret_cast<Communicator*>(comm->c_pml_comm);
  }

  [[nodiscard]] std::uint64_t tag(int tag) const { return context_ | static_cast<std::uint32_t>(tag); }
  /// Null for a rank that has not been named yet, and for MPI_ANY_SOURCE.
  [[nodiscard]] sennit_peer* known_peer(int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return index < peers_.size() ? peers_[index] : nullptr;
  }
  sennit_peer* peer(int rank) {
    sennit_peer* known = known_peer(rank);
    return known != nullptr ? known : find_peer(rank);
  }
  Pattern pattern(int source, int wanted) {
    sennit_peer* from = source == MPI_ANY_SOURCE ? nullptr : peer(source);
    return wanted == MPI_ANY_TAG ? Pattern{from, context_, receipt_bit | INT32_MAX}
                                 : Pattern{from, tag(wanted), receipt_bit};
  }
  int rank(sennit_peer* of) { return of == last_sender_ ? last_rank_ : find_rank(of); }
  /// MPI_UNDEFINED if it has none.
  int rank_of(Name name);
  /// Whether a process that may send to us in it has been lost.
  bool broken() { return !network->lost().empty() && has_lost(); }

  /// The last send that asked for a receipt with no number. The pool may have used it again since.
  const Request* last_for_receipt = nullptr;
  std::shared_ptr<Collectives> collectives;  ///< See coll.cpp.

 private:
  explicit Communicator(ompi_communicator_t& comm);
  sennit_peer* find_peer(int rank);
  int find_rank(sennit_peer* of);
  bool has_lost();
  void drop_messages() const;

  const std::uint64_t context_;
  std::vector<sennit_peer*> peers_;  ///< As long as the highest rank that was used.
  sennit_peer* last_sender_ = nullptr;
  int last_rank_ = 0;
  ompi_group_t& group_;
  std::unordered_map<Name, int> ranks_;
};

}  // namespace sennit::openmpi
