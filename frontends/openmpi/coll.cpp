// The component that gives a communicator a board once it is in steady use, and otherwise passes each call
// on.
#include <system_error>

#include "openmpi/calls.hpp"
#include "openmpi/collectives.hpp"

extern "C" mca_base_framework_t ompi_coll_base_framework;

namespace sennit::openmpi {

/// One communicator's. Its calls are collective, and run outside the lock.
class Collectives {
 public:
  explicit Collectives(ompi_communicator_t* comm) : comm_(comm), usual_(*comm->c_coll) {}
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  ~Collectives() { boards_ -= board_ ? 1 : 0; }
  static Collectives& of(ompi_communicator_t* comm) { return *Communicator::of(comm).collectives; }

  int barrier() {
    // Programs expect a small message that was sent before a barrier to be there after it, and so ahead of
    // it.
    const std::uint64_t queued = requests->queued_sends();
    const bool willing = std::exchange(queued_sends_, queued) == queued;
    if (has_board(0) && openmpi::barrier(*board_, willing)) return MPI_SUCCESS;
    return usual_.barrier(comm_, usual_.barrier_module);
  }

  int allreduce(const void* from, void* to, int count, ompi_datatype_t* type, ompi_op_t* operation) {
    const Data data(to, count, type);
    if (has_board(data.size()) &&
        openmpi::allreduce(*board_, from == MPI_IN_PLACE ? to : from, data, operation))
      return MPI_SUCCESS;
    return usual_.allreduce(from, to, count, type, operation, comm_, usual_.allreduce_module);
  }

  int alltoall(const void* from, int sent, ompi_datatype_t* sent_type, void* to, int count,
               ompi_datatype_t* type) {
    const Data data(to, count, type);
    if (has_board(data.size()) &&
        openmpi::alltoall(*board_, from == MPI_IN_PLACE ? data : Data(from, sent, sent_type), data))
      return MPI_SUCCESS;
    return usual_.alltoall(from, sent, sent_type, to, count, type, comm_, usual_.alltoall_module);
  }

  int broadcast(void* buffer, int count, ompi_datatype_t* type, int root) {
    const Data data(buffer, count, type);
    // A rank that describes the same with a count of 0 does not get here.
    if (data.size() == 0) return MPI_SUCCESS;
    if (has_board(data.size()) && openmpi::broadcast(*board_, data, root)) return MPI_SUCCESS;
    return usual_.broadcast(buffer, count, type, root, comm_, usual_.broadcast_module);
  }

 private:
  /// What the communicator would use without this component.
  struct Usual {
    explicit Usual(const mca_coll_base_comm_coll_t& all)
        : barrier(all.coll_barrier),
          barrier_module(all.coll_barrier_module),
          allreduce(all.coll_allreduce),
          allreduce_module(all.coll_allreduce_module),
          alltoall(all.coll_alltoall),
          alltoall_module(all.coll_alltoall_module),
          broadcast(all.coll_bcast),
          broadcast_module(all.coll_bcast_module) {}

    mca_coll_base_module_barrier_fn_t barrier;
    mca_coll_base_module_t* barrier_module;
    mca_coll_base_module_allreduce_fn_t allreduce;
    mca_coll_base_module_t* allreduce_module;
    mca_coll_base_module_alltoall_fn_t alltoall;
    mca_coll_base_module_t* alltoall_module;
    mca_coll_base_module_bcast_fn_t broadcast;
    mca_coll_base_module_t* broadcast_module;
  };

  static constexpr int most_boards = 64;

  bool has_board(std::size_t size) {
    if (calls_to_repay_ > 0) [[unlikely]] {
      calls_to_repay_ -= std::min(calls_to_repay_, 1 + size / (16 << 10));
      if (calls_to_repay_ == 0) set_up();
    }
    return board_ != nullptr;
  }

  void set_up() {
    const bool first = ompi_comm_rank(comm_) == 0;
    std::unique_ptr<Board> board;
    SharedPages::Handle handle;
    std::string obstacle = attempt([&] {
      board = prepare();
      if (first) handle = board->pages().make(board->size());
    });
    check(usual_.broadcast(&handle, sizeof handle, MPI_BYTE, 0, comm_, usual_.broadcast_module));
    if (obstacle.empty() && !first && handle.process != 0)
      obstacle = attempt([&] { board->pages().join(handle, board->size()); });
    int ready = obstacle.empty() ? 1 : 0;
    check(usual_.allreduce(MPI_IN_PLACE, &ready, 1, MPI_INT, MPI_MIN, comm_, usual_.allreduce_module));
    if (!obstacle.empty()) tell("messages: " + obstacle);
    if (ready == 0) return;
    board->pages().close_door();
    board_ = std::move(board);
    ++boards_;
    if (first) tell("shared memory");
  }

  void tell(const std::string& way) const {
    opal_output_verbose(1, ompi_coll_base_framework.framework_output,
                        "sennit: the collectives of '%s' use %s", comm_->c_name, way.c_str());
  }

  /// Connects to every rank, so that a wait hears of any death.
  [[nodiscard]] std::unique_ptr<Board> prepare() const {
    if (boards_ >= most_boards) throw std::runtime_error("too many communicators have shared memory");
    if (ompi_group_have_remote_peers(comm_->c_local_group))
      throw std::runtime_error("it spans several hosts");
    Lock lock;
    std::vector<sennit_peer*> peers;
    for (int rank = 0; rank < ompi_comm_size(comm_); ++rank) {
      peers.push_back(Communicator::of(comm_).peer(rank));
      if (rank == ompi_comm_rank(comm_)) continue;
      network->await_connection(lock, peers.back());
      if (network->link(peers.back()) != "shm")
        throw std::runtime_error("its ranks use another link than shm");
    }
    return std::make_unique<Board>(ompi_comm_rank(comm_), std::move(peers));
  }

  /// Returns why it has failed, or nothing.
  template <typename Work>
  static std::string attempt(Work work) try {
    work();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  } catch (const Failure&) {
    return "a rank cannot be reached";
  }

  static inline std::atomic<int> boards_{0};

  ompi_communicator_t* const comm_;
  std::unique_ptr<Board> board_;
  std::size_t calls_to_repay_ = 64;  ///< The cost of making a board. A large call counts as several.
  std::uint64_t queued_sends_ = 0;   ///< At the last barrier.
  const Usual usual_;
};

namespace {

using Module = mca_coll_base_module_t;

int on_barrier(ompi_communicator_t* comm, Module* /*module*/) { return Collectives::of(comm).barrier(); }

int on_allreduce(const void* from, void* to, int count, ompi_datatype_t* type, ompi_op_t* operation,
                 ompi_communicator_t* comm, Module* /*module*/) {
  return Collectives::of(comm).allreduce(from, to, count, type, operation);
}

int on_alltoall(const void* from, int sent, ompi_datatype_t* sent_type, void* to, int count,
                ompi_datatype_t* type, ompi_communicator_t* comm, Module* /*module*/) {
  return Collectives::of(comm).alltoall(from, sent, sent_type, to, count, type);
}

int on_broadcast(void* buffer, int count, ompi_datatype_t* type, int root, ompi_communicator_t* comm,
                 Module* /*module*/) {
  return Collectives::of(comm).broadcast(buffer, count, type, root);
}

int enable_collectives(Module* /*module*/, ompi_communicator_t* comm) {
  const mca_coll_base_comm_coll_t& usual = *comm->c_coll;
  if (!usual.coll_barrier || !usual.coll_allreduce || !usual.coll_alltoall || !usual.coll_bcast)
    return OMPI_ERR_NOT_AVAILABLE;
  Communicator::of(comm).collectives = std::make_shared<Collectives>(comm);
  return OMPI_SUCCESS;
}

bool user_chooses_algorithms() {
  const bool* chooses = nullptr;
  const int index = mca_base_var_find("ompi", "coll", "tuned", "use_dynamic_rules");
  return index >= 0 && mca_base_var_get_value(index, &chooses, nullptr, nullptr) == OPAL_SUCCESS && *chooses;
}

/// All ranks must give the same answer, so it does not ask where they are.
Module* query_collectives(ompi_communicator_t* comm, int* priority) {
  if (network == nullptr || tolerant() || OMPI_COMM_IS_INTER(comm) || ompi_comm_size(comm) < 2 ||
      ompi_comm_size(comm) > Board::most_ranks || user_chooses_algorithms()) {
    return nullptr;
  }
  // Its last fields differ within a series, so Open MPI must make it.
  Module* module = OBJ_NEW(mca_coll_base_module_t);
  if (module == nullptr) return nullptr;
  module->coll_module_enable = entry<enable_collectives>;
  module->coll_barrier = entry<on_barrier>;
  module->coll_allreduce = entry<on_allreduce>;
  module->coll_alltoall = entry<on_alltoall>;
  module->coll_bcast = entry<on_broadcast>;
  constexpr int just_above_tuned = 31;
  *priority = just_above_tuned;
  return module;
}

}  // namespace
}  // namespace sennit::openmpi

extern "C" {
[[gnu::visibility("default")]] mca_coll_base_component_t mca_coll_sennit_component{
    .collm_version = SENNIT_COMPONENT("coll", 2, OMPI_MAJOR_VERSION == 4 ? 0 : 4),
    .collm_init_query = [](bool /*progress_threads*/, bool /*mpi_threads*/) -> int { return OMPI_SUCCESS; },
    .collm_comm_query = sennit::openmpi::query_collectives};
}
