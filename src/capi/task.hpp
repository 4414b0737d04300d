// What the library keeps in the reserved bytes of a sennit_request.
#pragma once

#include <atomic>
#include <new>

#include "runtime/worker.hpp"
#include "sennit/sennit.h"

namespace sennit::capi {

struct Heir;

struct Task : ListHook<> {
  enum class Kind : std::uint8_t {
    send,
    notify,
    transfer,
    connect,
    event,
    // These get a message, and all but a probe and a consumed one can give it back.
    probe,
    claimed,
    consumed,
    scattered,
    receive,
    any_size,
    notification,
  };
  enum class State : std::uint8_t {
    open,
    parked,  ///< A receive that is not in the engine until the program next looks at it.
    done,
    handed_over,
  };

  /// A message that did not fit the buffer, in case it is given back.
  struct Uncut {
    engine::OwnedBytes bytes;
    std::size_t size;
  };

  [[nodiscard]] bool gets_message() const { return kind >= Kind::probe; }
  [[nodiscard]] bool matches() const { return kind >= Kind::consumed; }
  [[nodiscard]] bool ended() const { return state.load(std::memory_order_acquire) >= State::done; }
  [[nodiscard]] memory::Segments segments() const {
    return kind == Kind::scattered ? memory::Segments(*pieces) : memory::Segments(&buffer, 1);
  }
  [[nodiscard]] engine::Space space() const {
    return kind == Kind::notification ? engine::Space::notification : engine::Space::tagged;
  }

  /// A request's results do not change while this is State::handed_over, so they are read outside the lock.
  std::atomic<State> state{State::open};
  Kind kind = Kind::send;
  bool directed = false;             ///< A receive from the request's `peer` alone.
  std::atomic<bool> watched{false};  ///< A wait for this receive has timed out; see Receives::watch().
  bool plain = true;                 ///< It owns no memory, so the next post can reuse it.
  bool indexed = false;              ///< It is in the index of Heirs.
  engine::OperationId id = engine::OperationId::none;
  iovec buffer{};
  std::uint64_t tag = 0;
  std::uint64_t ignore = 0;
  std::uint64_t sequence = 0;                  ///< Of its message; 0 if it has none.
  std::int64_t end_time;                       ///< Set only with SENNIT_TIMED.
  std::uint64_t order = 0;                     ///< Of posting, among receives.
  Heir* heir = nullptr;                        ///< Set while Heirs knows of it.
  std::unique_ptr<std::vector<iovec>> pieces;  ///< The buffer of a scattered receive.
  std::unique_ptr<char[]> reason;
  std::unique_ptr<Uncut> uncut;
  std::unique_ptr<runtime::Dial> dial;
  sennit_consumer consume;  ///< Set only for Kind::consumed.
};

// The reserved bytes start with the endpoint, which is null in an idle request. Otherwise a Task follows.
constexpr std::size_t task_offset = sizeof(void*);
static_assert(task_offset + sizeof(Task) <= sizeof(sennit_request::reserved));

inline sennit_endpoint* endpoint_of(const sennit_request& request) {
  return static_cast<sennit_endpoint*>(
      load<void*>(reinterpret_cast<const std::byte*>(request.reserved.bytes)));
}

inline Task& task_of(sennit_request& request) {
  return *std::launder(reinterpret_cast<Task*>(request.reserved.bytes + task_offset));
}

inline sennit_request& request_of(Task& task) {
  return *reinterpret_cast<sennit_request*>(reinterpret_cast<std::byte*>(&task) - task_offset -
                                            offsetof(sennit_request, reserved));
}

inline void attach_task(sennit_endpoint& endpoint, sennit_request& request) {
  store(reinterpret_cast<std::byte*>(request.reserved.bytes), static_cast<void*>(&endpoint));
  new (request.reserved.bytes + task_offset) Task;
  request.peer = nullptr;
  request.data = nullptr;
}

/// Its end is announced by a callback or the completion queue, so nobody need look at it.
inline bool reports(const sennit_request& request) {
  return request.callback != nullptr || (request.flags & SENNIT_QUEUED) != 0;
}

inline engine::Peer* inner(sennit_peer* peer) { return reinterpret_cast<engine::Peer*>(peer); }
inline sennit_peer* outer(engine::Peer* peer) { return reinterpret_cast<sennit_peer*>(peer); }

}  // namespace sennit::capi
