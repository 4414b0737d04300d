// One endpoint of any front end: an engine, its links, its peers and its background thread.
#pragma once

#include <functional>
#include <memory>

#include "runtime/biased_lock.hpp"
#include "runtime/peering.hpp"
#include "runtime/progress_thread.hpp"
#include "wireup/connector.hpp"

namespace sennit::runtime {

struct WorkerOptions {
  Settings settings;
  /// Where to listen for peers that have the user's key. Without it, only the holders of the address get in.
  std::optional<wireup::Chosen> chosen;
  bool shared = false;         ///< The program may call from several threads at once.
  bool automatic = false;      ///< Peers are served promptly while the program does not call.
  bool devices = true;         ///< Buffers and regions may be device memory.
  std::string name;            ///< Peers learn it in the greeting. At most 63 bytes.
  std::uint64_t features = 0;  ///< They learn these bits too.
  /// Called like the listener, for each peer that cannot be reached or ends without having closed.
  std::function<void(const Error&)> on_lost = nullptr;
};

class Worker final : transport::Host, engine::Environment, ProgressThread::Client {
 public:
  /// Closes it. In a forked child it does nothing, since all that the worker has is the parent's.
  struct Closer {
    void operator()(Worker* worker) const noexcept;
  };
  using Pointer = std::unique_ptr<Worker, Closer>;

  /// The listener and the regions must outlive the worker.
  static Pointer open(WorkerOptions options, engine::Listener& listener, const memory::RegionTable& regions);

  // Any thread may call these.

  [[nodiscard]] const Settings& settings() const override { return settings_; }
  [[nodiscard]] const wire::Address& address() const { return address_; }
  /// Why there is no NIC link; empty if there is one.
  [[nodiscard]] std::string_view without_nic() const { return ofi_ ? std::string_view() : ofi_remark_; }
  /// Readable when an armed worker has work.
  [[nodiscard]] int descriptor() const { return poller_.descriptor(); }
  /// It belongs to the parent of this process, and must not be used.
  [[nodiscard]] bool inherited() const { return generation_ != os::fork_generation(); }
  BiasedLock& lock() { return lock_; }
  void set_automatic(bool automatic) { thread_.set_automatic(automatic); }
  /// Counts the threads that sleep on descriptor() and will make progress when woken.
  std::atomic<unsigned>& sleepers() { return thread_.sleepers; }

  /// A call of the program's that only makes progress or looks.
  class Entry {
   public:
    explicit Entry(Worker& worker) : lock_(worker.lock_) { lock_.enter(); }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { lock_.leave(); }

   private:
    BiasedLock& lock_;
  };

  /// A call of the program's that changes something, which those who sleep on the worker must then look at.
  class Post : Entry {
   public:
    explicit Post(Worker& worker) : Entry(worker) {
      worker.posted_ = true;
      if (worker.armed_) [[unlikely]]
        worker.wake_all();
    }
  };

  /// Runs `action`, which must not throw, as a Post if that needs no mutex and wakes nobody. False if it has
  /// not run, or has returned false.
  template <typename Action>
  bool post_quickly(Action&& action) {
    const bool done = lock_.enter_quickly() && !armed_ && action();
    lock_.leave_quickly();
    return done;
  }

  /// Like Post, for a thread that the program has not put in order with its other calls.
  class Visit : BiasedLock::Visit {
   public:
    explicit Visit(Worker& worker) : BiasedLock::Visit(worker.lock_) { worker.wake_all(); }
  };

  // These need one of the three above.

  engine::Engine& engine() {
    assert(lock_.held());
    return engine_;
  }

  /// The peer stays until it is released as often as it was held. Holding sends nothing.
  engine::Peer& hold(const wire::Address& address);
  static void hold(const engine::Peer& peer) { ++Record::of(peer).holds; }
  void release(const engine::Peer& peer) {
    assert(lock_.held());
    directory_.release(Record::of(peer));
  }
  /// Starts to reach whoever is at `target` now, and does not block. With no deadline, the connect timeout
  /// counts; a deadline that passes gives Errc::timed_out. If this throws, nothing has started.
  void connect(Dial& dial, wireup::Target target, std::optional<os::Time> deadline);
  /// Harmless if it is done. Otherwise it never will be, and nothing touches it again.
  void cancel(Dial& dial) {
    if (dials_) dials_->cancel(dial);
  }
  std::string name_of(const engine::Peer& peer) override;
  std::map<std::uint64_t, Record>& records() { return directory_.all(); }
  [[nodiscard]] engine::Statistics totals() const { return directory_.totals(); }
  /// Only until the worker is closed.
  [[nodiscard]] const wire::Identity& identity() const { return connector_.value().identity(); }

  /// Ends every peer's use of a region that has left the table.
  void forget(const memory::Region& region);
  /// From here on the listener hears of every access to a region that is now watched.
  void recall(const memory::Region& region);
  /// The same for all regions.
  void stop_lending();

  /// Has the next progress() ask the kernel too, which is how the death of a peer on this host shows.
  void check_descriptors() { chores_.fetch_or(Chore::read_poller); }
  /// What a Post does, for an Entry that has changed something after all.
  void wake_all();

  /// Sends and delivers what it can without waiting. True if anything happened.
  bool progress() {
    assert(lock_.held());
    thread_.note_poll();
    if (armed_ || chores_.load(std::memory_order_relaxed) != 0) [[unlikely]]
      return progress_with_chores(false);
    return poll();
  }

  /// progress() for a program that asks for `ready()`. If its habit after a post is to poll until an answer
  /// comes, this lingers for a moment: MPI's own loop around the poll is long, and would notice the answer
  /// late.
  template <typename Ready>
  bool progress_towards(Ready ready) {
    const bool posted = std::exchange(posted_, false);
    if (watching_habit_) [[unlikely]] {
      watching_habit_ = false;
      program_waits_ = !posted && !settings_.forces(Force::no_lingering);
    }
    bool worked = progress();
    if (!posted || ready() || armed_) return worked;
    // Every 64th time this returns at once, to see whether the program's next call is still another poll.
    watching_habit_ = !program_waits_ || ++lingerings_ % 64 == 0;
    os::Time deadline = os::never;
    for (unsigned polls = 1; !watching_habit_; ++polls) {
      thread_.note_poll();
      worked |= poll();
      if (ready()) break;
      if (polls % 16 != 0) continue;
      const os::Time now = os::now();
      if (now >= deadline) break;
      deadline = std::min(deadline, now + std::chrono::nanoseconds(1500));
    }
    return worked;
  }

  /// False if there is work now. Otherwise descriptor() turns readable or `signal` is raised when there is.
  bool arm(const os::Signal& signal);
  /// The signal is not raised any more.
  void disarm(const os::Signal& signal);

  /// Waits, within the close timeout, until what counts as sent has left, and ends every peer.
  /// The worker is inert afterwards. It needs no entry, and nothing else may be using the worker.
  void close() noexcept;

 private:
  Worker(WorkerOptions options, engine::Listener& listener, const memory::RegionTable& regions);
  ~Worker() = default;

  enum Chore : unsigned { read_inbox = 1, read_poller = 2, tick = 4 };

  bool poll() {
    bool worked = false;
    try {
      // By index: a link may pass a connection on to one that was not in use.
      for (std::size_t i = 0; i < active_count_; ++i) worked |= active_[i]->poll();
    } catch (...) {
      fail_all(current_error());
    }
    return engine_.progress() || worked;
  }

  // worker.cpp
  void open_links();
  bool progress_with_chores(bool in_background);
  void disarm_links();
  bool arm_links();
  bool on_tick(os::Time now);
  void fail_all(const Error& reason);
  void linger();
  os::Poller& poller() override { return poller_; }
  [[nodiscard]] const memory::RegionTable* regions() const override { return &regions_; }
  [[nodiscard]] bool lends(memory::Kind kind) const override {
    return lends_ && (kind == memory::Kind::host || engine_.shares_device_memory());
  }
  [[nodiscard]] const os::Pager* pager() const override {
    return settings_.forces(Force::no_paging) ? nullptr : &thread_.pager();
  }
  void poll_soon() override { thread_.poll_soon(); }
  void cancel_poll_soon() override { thread_.cancel_poll_soon(); }
  os::Time greet(os::Time now) override;
  void request_tick() override;
  void on_descriptors_closed() override;
  Served serve(const os::Signal& signal, bool watch, bool spin) override;

  // worker_peers.cpp
  void post(wireup::ConnectorEvent event);
  void request_chore(Chore chore);
  bool read_events();
  template <typename Event>
  void on_event(Event& event) {
    peering_->on_event(event);
  }
  void on_event(wireup::Connected& event);
  void on_event(wireup::DialFailed& event);
  void on_event(wireup::StreamOffered& event);
  void adopt(Record& record, transport::Connection connection);
  void activate(transport::Link& link);
  void dial(engine::Peer& peer) override;
  void on_ended(engine::Peer& peer) override;
  void on_channel(std::uint64_t serial, transport::Channel& channel) override;
  void on_declined(transport::Connection connection) override;
  void on_failed(std::uint64_t serial, const Error& reason) override;
  bool tend_peers(os::Time now);
  void note_statistics(const Record& record);

  static constexpr std::size_t link_count = 4;

  BiasedLock lock_;
  bool armed_ = false;
  bool posted_ = false;  ///< Since the last progress_towards(). The next three are what that has learnt.
  bool watching_habit_ = false;
  bool program_waits_ = false;
  unsigned lingerings_ = 0;
  std::atomic<unsigned> chores_{0};
  std::size_t active_count_ = 0;
  std::array<transport::Link*, link_count> active_{};  ///< The links that have had a connection.
  const std::function<void(const Error&)> on_lost_;
  engine::Engine engine_;

  const memory::RegionTable& regions_;
  bool lends_ = true;
  const Settings settings_;
  const std::uint32_t generation_ = os::fork_generation();
  os::Poller poller_;
  os::Signal inbox_signal_;
  Directory directory_;
  std::unique_ptr<transport::Link> self_;
  std::unique_ptr<transport::Link> shm_;
  std::unique_ptr<transport::Link> ofi_;
  std::unique_ptr<transport::Link> tcp_;
  std::string ofi_remark_;  ///< Why there is no NIC link.
  std::vector<const os::Signal*> waiters_;
  std::vector<std::string> statistics_;
  bool closed_ = false;

  std::mutex inbox_mutex_;
  std::vector<wireup::ConnectorEvent> inbox_;
  std::optional<wireup::Connector> connector_;
  std::optional<Dials> dials_;
  std::optional<Peering> peering_;
  wire::Address address_;
  ProgressThread thread_;
};

}  // namespace sennit::runtime
