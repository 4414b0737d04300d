#include <algorithm>
#include <list>
#include <mutex>

#include "memory/gpu/cuda/api.hpp"
#include "memory/gpu/cuda/kernel.hpp"

namespace sennit::memory::cuda {
namespace {

/// From this size on, a call for each copy costs little beside the copy, and takes no multiprocessor.
constexpr std::size_t large_move = 4 * MiB;
constexpr std::size_t shortest_list = 8;
/// What one block of the kernel's grid copies at most.
constexpr std::size_t kernel_step = 64 * KiB;

constexpr std::string_view starting = "start a copy of CUDA memory";

static_assert(sizeof(Move) == 24);

/// Our kernel in one context. Loading it may wait for the program's own, so the streams there share it.
class Kernel {
 public:
  /// That context is current.
  static std::shared_ptr<Kernel> in(const Api& api, void* context) {
    struct Loaded {
      std::mutex mutex;
      std::map<void*, std::weak_ptr<Kernel>> kernels;
    };
    static auto& loaded = *new Loaded;
    std::unique_lock lock(loaded.mutex);
    if (auto known = loaded.kernels[context].lock()) return known;
    lock.unlock();
    auto kernel = std::make_shared<Kernel>(api, context);
    lock.lock();
    loaded.kernels[context] = kernel;
    return kernel;
  }

  Kernel(const Api& api, void* context) : api_(api), context_(context) {
    if (api_.cuModuleLoadData(&module_, kernel_text) != CUDA_SUCCESS) {
      module_ = nullptr;
    } else if (api_.cuModuleGetFunction(&function_, module_, kernel_name) != CUDA_SUCCESS) {
      function_ = nullptr;
    }
  }
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel() {
    if (module_ != nullptr) clean_up(api_, context_, [&] { api_.cuModuleUnload(module_); });
  }

  /// Null where the driver's PTX compiler is missing or switched off.
  [[nodiscard]] CUfunction function() const { return function_; }

 private:
  const Api& api_;
  void* context_;
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
};

/// A non-blocking stream, so that no copy waits behind a kernel that is waiting for it.
///
/// A list goes by our kernel where that is sure to reach both ends, since within one GPU the driver's batch
/// is no faster than its single copies. Otherwise it goes by that batch, or on an old driver one by one.
class Stream final : public CopyQueue {
 public:
  Stream(const Api& api, const Route& route) : api_(api), route_(route) {
    const InContext scope(api_, route_.context());
    api_.check(api_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a CUDA stream");
  }

  ~Stream() override {
    clean_up(api_, route_.context(), [&] {
      for (const Job& job : jobs_) {
        if (job.event != nullptr) api_.cuEventDestroy(job.event);
        if (job.list != nullptr) api_.cuMemFreeHost(job.list);
      }
      api_.cuStreamDestroy(stream_);
    });
  }

  void prepare() override {
    const InContext scope(api_, route_.context());
    has_kernel();
  }

  CopyId start(std::span<const Move> moves) override {
    const InContext scope(api_, route_.context());
    std::size_t small = moves.size();
    std::size_t steps = moves.size();  // Perhaps too many.
    for (const Move& move : moves) {
      if (move.size <= kernel_step) continue;
      small -= move.size < large_move ? 0 : 1;
      steps += move.size < large_move ? (move.size - 1) / kernel_step : 0;
    }
    const bool by_kernel = small >= shortest_list && has_kernel();
    Job& job = take_job(by_kernel ? steps : 0);
    try {
      if (by_kernel) launch(moves, job.list);
      const bool listed = by_kernel || (small >= shortest_list && submit_batch(moves));
      for (const Move& move : moves.first(listed && small == moves.size() ? 0 : moves.size())) {
        if (!listed || move.size >= large_move) api_.check(copy(move), starting);
      }
      api_.check(api_.cuEventRecord(job.event, stream_), "record a CUDA event");
    } catch (...) {
      api_.cuStreamSynchronize(stream_);
      idle_.push_back(&job);
      throw;
    }
    return std::bit_cast<CopyId>(&job);
  }

  bool finished(CopyId copies) override {
    Job* job = std::bit_cast<Job*>(copies);
    idle_.push_back(job);
    if (has_passed(api_, route_.context(), job->event, "copy CUDA memory")) return true;
    idle_.pop_back();
    return false;
  }

 private:
  /// Kept for the next list, since freeing pinned memory waits for the whole device.
  struct Job {
    CUevent event = nullptr;
    Move* list = nullptr;  ///< Pinned, for the kernel to read.
    std::size_t room = 0;
  };

  Job& take_job(std::size_t room) {
    if (room > 0) room = std::bit_ceil(std::max<std::size_t>(room, 512));
    const auto fits = [&](const Job* job) { return job->room >= room; };
    if (std::ranges::none_of(idle_, fits)) {
      if (idle_.capacity() <= jobs_.size()) idle_.reserve(2 * jobs_.size() + 1);
      idle_.push_back(&jobs_.emplace_back());
      if (room > 0) {
        // With unified addressing, every device reaches such memory at the host's address.
        void* list = nullptr;
        api_.check(api_.cuMemHostAlloc(&list, room * sizeof(Move),
                                       CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
                   "pin host memory for CUDA");
        jobs_.back() = {nullptr, static_cast<Move*>(list), room};
      }
    }
    const auto found = std::ranges::find_if(idle_, fits);
    Job& job = **found;
    if (job.event == nullptr) {
      CUevent event = nullptr;
      api_.check(api_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
      job.event = event;
    }
    idle_.erase(found);
    return job;
  }

  /// A kernel's bad access ends the program's whole context, so it is given only what this context has
  /// mapped.
  [[nodiscard]] bool kernel_reaches() const {
    if (!route_.staged) return route_.to == route_.from;
    CUdevice device = 0;
    int same_address = 0;
    return api_.cuCtxGetDevice(&device) == CUDA_SUCCESS &&
           api_.cuDeviceGetAttribute(&same_address,
                                     CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                                     device) == CUDA_SUCCESS &&
           same_address != 0;
  }

  bool has_kernel() {
    if (!std::exchange(kernel_tried_, true) && kernel_reaches()) kernel_ = Kernel::in(api_, route_.context());
    return kernel_ && kernel_->function() != nullptr;
  }

  void launch(std::span<const Move> moves, Move* list) {
    unsigned count = 0;
    for (const Move& move : moves) {
      if (move.size <= kernel_step) {
        list[count++] = move;
        continue;
      }
      for (std::size_t at = 0; move.size < large_move && at < move.size; at += kernel_step)
        list[count++] = {move.to + at, move.from + at, std::min(kernel_step, move.size - at)};
    }
    void* parameter = static_cast<void*>(&list);
    api_.check(api_.cuLaunchKernel(kernel_->function(), count, 1, 1, kernel_threads, 1, 1, 0, stream_,
                                   &parameter, nullptr),
               starting);
  }

  /// False if the driver has no such call.
  bool submit_batch(std::span<const Move> moves) {
    if (api_.copy_batch == nullptr && api_.first_copy_batch == nullptr) return false;
    std::vector<CUdeviceptr> to;
    std::vector<CUdeviceptr> from;
    std::vector<std::size_t> sizes;
    for (const Move& move : moves) {
      if (move.size >= large_move) continue;
      to.push_back(number(move.to));
      from.push_back(number(move.from));
      sizes.push_back(move.size);
    }
    BatchAttributes attributes;
    std::size_t first = 0;
    std::size_t failed = 0;
    const CUresult result = api_.copy_batch != nullptr
                                ? api_.copy_batch(to.data(), from.data(), sizes.data(), sizes.size(),
                                                  &attributes, &first, 1, stream_)
                                : api_.first_copy_batch(to.data(), from.data(), sizes.data(), sizes.size(),
                                                        &attributes, &first, 1, &failed, stream_);
    if (result == CUDA_ERROR_NOT_SUPPORTED) return false;
    api_.check(result, starting);
    return true;
  }

  [[nodiscard]] CUresult copy(const Move& move) const {
    if (route_.to == nullptr || route_.from == nullptr || route_.to == route_.from)
      return api_.cuMemcpyAsync(number(move.to), number(move.from), move.size, stream_);
    return api_.cuMemcpyPeerAsync(number(move.to), static_cast<CUcontext>(route_.to), number(move.from),
                                  static_cast<CUcontext>(route_.from), move.size, stream_);
  }

  const Api& api_;
  const Route route_;
  CUstream stream_ = nullptr;
  bool kernel_tried_ = false;
  std::shared_ptr<Kernel> kernel_;
  std::list<Job> jobs_;
  std::vector<Job*> idle_;  ///< It has room for all, so giving one back cannot fail.
};

}  // namespace

std::unique_ptr<CopyQueue> open_stream(const Api& api, const Route& route) {
  return std::make_unique<Stream>(api, route);
}

}  // namespace sennit::memory::cuda
