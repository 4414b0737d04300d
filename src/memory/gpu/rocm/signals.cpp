#include <algorithm>
#include <bit>
#include <deque>
#include <list>

#include "memory/gpu/rocm/api.hpp"

namespace sennit::memory::rocm {
namespace {

/// A batch goes by a copy engine, and within one GPU a single large copy goes by a faster kernel.
constexpr std::size_t large_copy = MiB;
constexpr std::size_t most_in_batch = 32768;
/// Each takes an event of the kernel's, of which a process has 4,096.
constexpr std::size_t most_signals = 1024;

/// The runtime has no streams: each copy or batch runs by itself and lowers a signal of its own. Two must not
/// share one, since without PCIe atomics the engine stores a value that was worked out when the copy began.
class Signals final : public CopyQueue {
 public:
  Signals(const Api& api, hsa_agent_t to, hsa_agent_t from) : api_(api), to_(to), from_(from) {}
  ~Signals() override {
    for (const hsa_signal_t signal : idle_) api_.hsa_signal_destroy(signal);
  }

  CopyId start(std::span<const Move> moves) override {
    Job& job = jobs_.emplace_back();
    try {
      const bool listed = moves.size() > 1 && submit_batches(moves, job);
      for (const Move& move : moves) {
        if (!listed || move.size >= large_copy) copy(move, job);
      }
    } catch (...) {
      spin_until([&] { return reap(job); });
      jobs_.pop_back();
      throw;
    }
    return std::bit_cast<CopyId>(&job);
  }

  bool finished(CopyId copies) override {
    const Job* job = std::bit_cast<Job*>(copies);
    if (!reap(*job)) return false;
    const bool failed = job->failed;
    jobs_.erase(std::ranges::find(jobs_, job, [](const Job& one) { return &one; }));
    if (failed) {
      fail(Errc::device,
           "cannot copy ROCm memory: the copy engine reported an error. `dmesg` shows GPU faults.");
    }
    return true;
  }

 private:
  struct Job {
    std::size_t running = 0;
    bool failed = false;
    // The lists of a batch stay the caller's.
    std::vector<void*> to;
    std::vector<const void*> from;
    std::vector<std::size_t> sizes;
    std::vector<hsa_agent_t> agents;
  };

  void copy(const Move& move, Job& job) {
    api_.check(submit(job,
                      [&](hsa_signal_t signal) {
                        return api_.hsa_amd_memory_async_copy(move.to, to_, move.from, from_, move.size, 0,
                                                              nullptr, signal);
                      }),
               "start a copy of ROCm memory");
  }

  /// False, with nothing running, if the runtime has no batches or refuses these.
  bool submit_batches(std::span<const Move> moves, Job& job) {
    if (api_.copy_batch == nullptr || !batches_work_) return false;
    for (const Move& move : moves) {
      if (move.size >= large_copy) continue;
      job.to.push_back(move.to);
      job.from.push_back(move.from);
      job.sizes.push_back(move.size);
    }
    job.agents.assign(std::min(job.sizes.size(), most_in_batch), to_);
    for (std::size_t first = 0; first < job.sizes.size() && batches_work_; first += most_in_batch) {
      batches_work_ =
          submit(job, [&](hsa_signal_t signal) {
            const CopyList list{
                .count = static_cast<std::uint16_t>(std::min(job.sizes.size() - first, most_in_batch)),
                .signal = signal,
                .from = &job.from[first],
                .from_agent = from_,
                .to_agents = job.agents.data(),
                .to = &job.to[first],
                .sizes = &job.sizes[first]};
            return api_.copy_batch(&list, 1, 0, nullptr);
          }) == HSA_STATUS_SUCCESS;
    }
    if (!batches_work_) spin_until([&] { return reap(job); });
    return batches_work_;
  }

  template <typename Call>
  hsa_status_t submit(Job& job, Call&& call) {
    if (idle_.empty() && signals_ < most_signals) {
      idle_.reserve(most_signals);
      hsa_signal_t fresh{};
      api_.check(api_.hsa_signal_create(0, 0, nullptr, &fresh), "create an HSA signal");
      idle_.push_back(fresh);
      ++signals_;
    }
    if (idle_.empty()) spin_until([&] { return reap_oldest(); });
    const hsa_signal_t signal = idle_.back();
    running_.emplace_back(signal, &job);
    api_.hsa_signal_store_screlease(signal, 1);
    const hsa_status_t status = call(signal);
    if (status != HSA_STATUS_SUCCESS) {
      running_.pop_back();
      return status;
    }
    idle_.pop_back();
    ++job.running;
    return status;
  }

  bool reap_oldest() {
    const auto [signal, job] = running_.front();
    const hsa_signal_value_t value = api_.hsa_signal_load_scacquire(signal);
    if (value > 0) return false;
    job->failed |= value < 0;
    --job->running;
    idle_.push_back(signal);
    running_.pop_front();
    return true;
  }

  /// Whether all of the job has ended.
  bool reap(const Job& job) {
    while (job.running > 0 && reap_oldest()) {
    }
    return job.running == 0;
  }

  const Api& api_;
  const hsa_agent_t to_;
  const hsa_agent_t from_;
  bool batches_work_ = true;
  std::list<Job> jobs_;
  std::deque<std::pair<hsa_signal_t, Job*>> running_;
  std::vector<hsa_signal_t> idle_;
  std::size_t signals_ = 0;
};

}  // namespace

std::unique_ptr<CopyQueue> open_signals(const Api& api, hsa_agent_t to, hsa_agent_t from) {
  return std::make_unique<Signals>(api, to, from);
}

}  // namespace sennit::memory::rocm
