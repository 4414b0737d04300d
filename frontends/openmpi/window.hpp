// An MPI window: a region at each rank, beside a few words that other ranks lock with atomics. No rank has to
// call MPI for another's access to its memory.
#pragma once

#include <map>
#include <optional>

#include "openmpi/calls.hpp"
#include "openmpi/way_chooser.hpp"

namespace sennit::openmpi {

template <auto free>
struct Freer {
  void operator()(auto* object) const { free(object); }
};
using Region = std::unique_ptr<sennit_region, Freer<sennit_region_free>>;
using Remote = std::unique_ptr<sennit_remote, Freer<sennit_remote_free>>;

/// A region as other ranks learn of it.
struct Exposure {
  Exposure() = default;
  explicit Exposure(const sennit_region& region);

  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::uint32_t on_device = 0;
  std::uint32_t handle_size = 0;
  std::array<char, 120> handle{};
};

/// A rank's words for one window. Those of many windows share a region that ranks on its host map.
struct Words {
  std::uint64_t epoch_lock;
  std::uint64_t update_lock;
  std::uint64_t attachments;  ///< Counts the changes of a dynamic window's table, and is odd during one.
};

/// What each rank tells all others when a window is made.
struct Introduction {
  Exposure memory;  ///< Of a dynamic window, the table of what is attached.
  Exposure words;
  std::uint64_t words_offset = 0;
  std::int64_t unit = 0;
  std::int64_t error = MPI_SUCCESS;
};

/// Where an address of a window is, and how many bytes of the same region follow.
struct Place {
  sennit_remote* remote;
  std::uint64_t offset;
  std::uint64_t room;
  bool on_device;
  char* here;  ///< Set for this rank's own host memory.
};

/// One rank of a window, as an origin knows it. Every call needs the lock, and most may wait.
class Target {
 public:
  Target(Lock& lock, sennit_peer* peer, const Introduction& introduction, bool dynamic);

  [[nodiscard]] std::uint64_t address_of(std::ptrdiff_t displacement) const {
    return static_cast<std::uint64_t>(displacement) * introduction_.unit;
  }
  /// Learns what a dynamic window has attached by now.
  void refresh(Lock& lock);
  /// Throws unless the address is in the window.
  Place locate(std::uint64_t address);

  // On the word at this offset in Words.
  void acquire(Lock& lock, std::size_t word, bool exclusive);
  void release(Lock& lock, std::size_t word, bool exclusive);

  enum class Hold : std::uint8_t { none, unchecked, acquiring, shared, exclusive };
  Hold hold = Hold::none;
  std::size_t open = 0;               ///< Accesses that have not ended.
  std::optional<WayChooser> chooser;  ///< For another rank on this host.
  std::unique_ptr<Operation> spare;   ///< The last part of an access that has ended, for the next one.

 private:
  struct Piece {
    Exposure exposure;
    Remote remote;
  };

  Remote attach(const Exposure& exposure) const;
  /// It adds, fetches with an operand of 0, or exchanges a 0.
  std::uint64_t apply(Lock& lock, sennit_operator operation, std::size_t word, std::uint64_t operand);

  sennit_peer* const peer_;
  bool own_ = false;  ///< It is this rank.
  const Introduction& introduction_;
  Remote words_;
  Remote table_;  ///< Null unless the window is dynamic.
  std::uint64_t attachments_ = 0;
  std::map<std::uint64_t, Piece> pieces_;  ///< By the address after their last byte.
};

/// The calls take the lock themselves, unless they are given it.
class Window final : public ompi_osc_base_module_t {
 public:
  static constexpr std::size_t most_attachments = 1024;

  Window(ompi_win_t& win, void** base, std::size_t size, int unit, ompi_communicator_t* comm, int flavor);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();
  static Window& of(ompi_win_t* win) { return static_cast<Window&>(*win->w_osc_module); }

  // window.cpp
  void attach(void* base, std::size_t size);
  void detach(const void* base);
  /// Throws unless an epoch allows an access to this rank.
  Target& target_for_access(Lock& lock, int rank);
  void note_error(int error) { error_ = error_ != MPI_SUCCESS ? error_ : error; }

  // epochs.cpp
  void flush(int rank);
  void flush_all();
  void barrier();
  void fence(int assertions);
  void start(ompi_group_t* group, int assertions);
  void complete();
  void post(ompi_group_t* group, int assertions);
  bool test();
  void lock(int type, int rank, int assertions);
  void unlock(int rank);
  void lock_all(int assertions);
  void unlock_all();

  ompi_win_t& handle;
  std::size_t open = 0;  ///< Accesses that have not ended, to all ranks.

 private:
  Introduction expose(void** base, std::size_t size, int unit);
  Target& target(Lock& lock, int rank);
  void let_go() noexcept;
  void change_table(std::size_t index, const Exposure& entry);
  void poll_instead(Lock& lock);
  void take(Lock& lock, Target& from, bool exclusive);
  void give_back(Lock& lock, Target& to);
  std::vector<int> ranks_of(ompi_group_t* group) const;

  const int flavor_;
  ompi_communicator_t* comm_ = nullptr;
  std::vector<Introduction> introductions_;
  std::vector<std::unique_ptr<Target>> targets_;
  std::vector<int> met_;     ///< The ranks that have a target.
  int error_ = MPI_SUCCESS;  ///< Of an access, until a flush reports it.

  Words* words_ = nullptr;
  Region memory_;
  std::unique_ptr<Exposure[]> table_;  ///< An attachment takes the first free entry.
  std::vector<Region> attached_;       ///< In the order of the table.

  bool accessed_ = false;  ///< Since the last flush that had nothing to wait for.
  unsigned quick_flushes_ = 0;
  bool fenced_ = false;
  std::size_t locks_ = 0;
  enum class All : std::uint8_t { no, checked, unchecked } all_locked_ = All::no;
  std::optional<std::vector<int>> started_;             ///< Sorted.
  std::optional<std::vector<ompi_request_t*>> posted_;  ///< The receives of the origins' ends.
};

/// The place at a target that a call names.
struct Destination {
  int rank;
  std::ptrdiff_t displacement;
  int count;
  ompi_datatype_t* type;
};

// These start an access, and give a request for it unless `request` is null.

// transfer.cpp
void transfer(Window& window, sennit_direction direction, const Data& local, const Destination& destination,
              ompi_request_t** request);

// accumulate.cpp
struct Update {
  ompi_op_t* operation;  ///< Null to compare and swap.
  Data operands;
  Data results;  ///< Empty if they are not wanted.
  const void* expected = nullptr;
};
void accumulate(Window& window, const Update& update, const Destination& destination,
                ompi_request_t** request);

}  // namespace sennit::openmpi
