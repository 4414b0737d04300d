// What stands behind an Endpoint: the engine's face for the native API.
//
// Every handle counts as a reference, under the lock, and the last one deletes the core. Closing is separate,
// so a handle that outlives its endpoint gives errors.
#pragma once

#include <map>
#include <mutex>

#include "capi/copier.hpp"
#include "capi/service.hpp"
#include "memory/gpu/device_memory.hpp"
#include "runtime/waiting.hpp"
#include "sennit/sennit.hpp"

namespace sennit::native {

/// The state of a Request. Its results do not change once it is done, so they are read outside the lock.
struct Task : ListHook<> {
  enum class Kind : std::uint8_t { send, receive, message, notification, transfer, atomic };
  enum class Stage : std::uint8_t {
    posted,     ///< The engine has it, under `id`.
    seeking,    ///< It waits for a message whose size it does not know.
    copying,    ///< It has a job.
    moved,      ///< Its transfer has succeeded, and its notice is still to be sent.
    notifying,  ///< The engine has its notice.
  };

  /// What a plain send or receive does without.
  struct Extras {
    std::string reason;
    Match match;
    std::uint64_t serial = 0;  ///< The order in which `data` was found.
    std::shared_ptr<std::byte[]> data;
    std::optional<std::vector<std::byte>> notice;
    std::shared_ptr<Job> job;
  };

  Task() = default;
  explicit Task(Errc refusal) : done(true), error(refusal) {}

  Extras& more() { return extras ? *extras : *(extras = std::make_unique<Extras>()); }
  [[nodiscard]] bool receives() const { return kind >= Kind::receive && kind <= Kind::notification; }

  Core* core = nullptr;  ///< Null if it was refused, and is in no pool.
  std::atomic<bool> done{false};
  Kind kind = Kind::send;
  Stage stage = Stage::posted;
  bool shown = false;  ///< A wait has returned its notification.
  Errc error = Errc::ok;
  std::uint32_t slot = 0;
  engine::OperationId id = engine::OperationId::none;
  engine::Peer* peer = nullptr;  ///< Held.
  std::size_t size = 0;
  std::uint64_t tag = 0;
  std::uint64_t value = 0;
  std::unique_ptr<Extras> extras;
  Task* next_free = nullptr;
};

struct RegionState {
  RegionState() = default;
  RegionState(const RegionState&) = delete;
  RegionState& operator=(const RegionState&) = delete;
  ~RegionState();

  Core* core = nullptr;  ///< Null until the region has been opened.
  memory::Region region;
  Handle handle{};
  std::optional<SharedRegion> shared;
  memory::DeviceMemory device;
};

struct RemoteState {
  Peer peer;
  Target target;
};

class Core final : engine::Listener, runtime::Assistant {
 public:
  explicit Core(const Options& options);

  // core.cpp: the life of the core, of handles and of tasks

  /// Throws unless the core exists and belongs to this process.
  static Core& usable(Core* core) {
    if (core == nullptr || core->inherited()) [[unlikely]]
      fail_as_unusable(core);
    return *core;
  }
  [[nodiscard]] bool inherited() const { return generation_ != os::fork_generation(); }
  [[nodiscard]] runtime::Worker& worker() const { return *worker_; }
  runtime::WaitSet& waits() { return waits_; }

  /// Holds the lock for a call that changes something. It throws if the endpoint is closed.
  class Call : runtime::Worker::Post {
   public:
    explicit Call(Core& core) : Post(*core.worker_) {
      if (core.closed_) [[unlikely]]
        fail_as_closed();
    }
  };

  /// Drops one reference after running `last_words` under the lock. The core may be gone afterwards.
  template <typename Action>
  void release(Action&& last_words) noexcept {
    if (inherited()) return;
    bool last = false;
    {
      const runtime::Worker::Entry entry(*worker_);
      last_words();
      last = --references_ == 0;
    }
    if (last) [[unlikely]]
      destroy();
  }

  void close() noexcept;
  bool progress() {
    const runtime::Worker::Entry entry(*worker_);
    return !closed_ && worker_->progress();
  }
  /// Makes progress until `ready()`. False if the time ran out or the program interrupted it.
  bool wait(Timeout timeout, const std::function<bool()>& ready);

  /// Under the lock.
  void share(engine::Peer& peer, Peer& empty) {
    runtime::Worker::hold(peer);
    ++references_;
    empty.core_ = this;
    empty.peer_ = &peer;
  }
  static Core* of(const Peer& peer) { return peer.core_; }
  static engine::Peer& inner(const Peer& peer) { return peer.peer_->actual(); }

  /// Calls `start(core, task)` under the lock. Whatever it throws becomes the request's answer.
  template <typename Start>
  static Request post(Core* core, Task::Kind kind, Start&& start) noexcept {
    try {
      Request request;
      {
        const Call call(usable(core));
        Task& task = core->open_task(kind);
        request.task_ = &task;
        start(*core, task);
        if ((kind == Task::Kind::send || kind == Task::Kind::transfer) &&
            task.done.load(std::memory_order_relaxed) && task.error == Errc::ok) {
          request.task_ = nullptr;
          request.size_ = task.size;
          request.tag_ = task.tag;
          core->recycle(task);
          --core->references_;
        }
      }
      return request;
    } catch (...) {
      return refuse(current_error());
    }
  }
  static Request refuse(const Error& error) noexcept;

  bool is_done(Task& task) {
    return task.done.load(std::memory_order_acquire) ||
           (task.kind == Task::Kind::notification && take_notification(task));
  }
  bool wait(Task& task, Timeout timeout);
  Result<Status> status_of(Task& task);
  void cancel(Task& task);
  void release(Task& task) noexcept;

  // messages.cpp. Those that take a task need the lock.

  Peer connect(wireup::Target target, Timeout timeout);
  std::vector<Peer> peers();
  bool alive(const Peer& peer);
  void send(Task& task, engine::Peer& peer, ConstBuffer message, std::uint64_t tag, engine::Space space);
  void receive(Task& task, engine::Peer* peer, Buffer into, Match match, engine::Space space);
  void receive_whole(Task& task, engine::Peer* peer, Match match);
  void notify(Task& task, engine::Peer& peer, ConstBuffer notice);

  // regions.cpp

  void open_region(RegionState& state);
  /// Under the lock.
  void close_region(RegionState& state, SharedRegion::State why);
  Target attach(const Peer& peer, const Handle& handle, Timeout timeout);

  // transfers.cpp. These need the lock.

  void move(Task& task, const RemoteState& remote, Direction direction, Buffer local, const Piece& piece,
            const Notice& notice);
  void move(Task& task, const RemoteState& remote, const std::shared_ptr<const Plan>& plan,
            const Notice& notice);
  void atomic(Task& task, const RemoteState& remote, engine::Operator operation, std::uint64_t offset,
              std::uint64_t operand, std::uint64_t compare);

 private:
  /// Says what a completion's context is.
  enum Cookie : std::uint64_t { for_task, for_peek, for_query, for_nobody };

  ~Core() = default;
  [[gnu::noinline]] void destroy() { delete this; }
  [[noreturn]] static void fail_as_unusable(const Core* core);
  [[noreturn]] static void fail_as_closed();
  static void accept(Errc answer) {
    if (answer != Errc::ok) [[unlikely]]
      fail_as_refused(answer);
  }
  [[noreturn]] static void fail_as_refused(Errc answer);

  Task& open_task(Task::Kind kind) {
    Task& task = tasks_.take();
    task.core = this;
    task.done.store(false, std::memory_order_relaxed);
    task.kind = kind;
    task.stage = Task::Stage::posted;
    task.id = engine::OperationId::none;
    task.size = task.tag = task.value = 0;
    ++references_;
    return task;
  }
  void recycle(Task& task) {
    if (task.peer != nullptr) worker_->release(*std::exchange(task.peer, nullptr));
    task.extras.reset();
    tasks_.give(task);
  }
  static void hold(Task& task, engine::Peer* peer) {
    if (task.peer != nullptr || peer == nullptr) return;
    runtime::Worker::hold(*peer);
    task.peer = peer;
  }
  static void finish(Task& task, Errc error = Errc::ok, const char* reason = nullptr) noexcept;
  void abort(Task& task, const char* reason);
  void look_around();

  void on_complete(const engine::Completion& completion) override;
  void on_other_completion(const engine::Completion& completion);
  void on_access(const engine::Access& /*access*/) override {}
  bool assist() override;

  bool seek(Task& task);
  bool take_notification(Task& task);
  bool pass_on(Task& task) noexcept;
  void send_notice(Task& task);
  void await_query();
  void answer_query();
  bool begin_transfer(Task& task, const RemoteState& remote, std::size_t size, const Notice& notice,
                      bool mapped);
  void submit(Task& task, const Target& target, Direction direction, memory::Segments segments,
              std::span<const engine::Block> blocks);
  void end_copy(Task& task, const SharedRegion& mapping, Direction direction, bool succeeded);
  void on_moved(Task& task);
  void advance_copies();

  const std::uint32_t generation_ = os::fork_generation();
  std::mutex closing_;
  bool closed_ = false;
  std::size_t references_ = 1;
  Pool<Task> tasks_;
  List<Task> seeking_;
  List<Task> copying_;
  List<Task> moved_;
  std::vector<Task*> passed_on_;  ///< They have taken a notification, and their requests are gone.
  std::uint64_t arrivals_seen_ = 0;
  std::uint64_t messages_sought_ = 0;
  engine::Completion peeked_;
  os::Time looked_around_;

  Query query_{};
  engine::Peer* asker_ = nullptr;  ///< Held from the arrival of a query until it is answered.
  bool query_ended_ = false;
  std::uint64_t queries_sent_ = 0;
  std::map<std::uint64_t, RegionState*> open_regions_;
  std::map<std::pair<wire::Identity, std::uint64_t>, std::weak_ptr<const SharedRegion>> mappings_;
  memory::RegionTable regions_;

  const std::function<bool()> interrupted_;
  Copier copier_;
  runtime::WaitSet waits_;
  runtime::Worker::Pointer worker_;
};

}  // namespace sennit::native
