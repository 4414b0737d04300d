// The calls of sennit.hpp, in terms of sennit.h. Include sennit.hpp, and not this.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>

#include "sennit/sennit.hpp"

namespace sennit {
namespace detail {

[[gnu::cold]] inline Error error_of(sennit_status status) noexcept {
  try {
    return {static_cast<Errc>(status), sennit_last_error()};
  } catch (const std::exception&) {
    return {static_cast<Errc>(status), {}};  // An empty text takes no memory.
  }
}

/// Runs a call that may throw an Error or run out of memory.
template <typename Answer, typename Call>
Answer caught(Call&& call) noexcept {
  try {
    return call();
  } catch (const Error& error) {
    return Answer(error);
  } catch (const std::exception&) {
    return Answer(error_of(SENNIT_EXHAUSTED));
  }
}

inline void check(sennit_status status) {
  if (status != SENNIT_OK) throw error_of(status);
}

/// The storage of a request, which must not move when its Request does.
struct Flight {
  sennit_request request = SENNIT_REQUEST_INIT;
  sennit_endpoint* endpoint = nullptr;
  bool receives = false;
  bool buffered = false;
  std::atomic<bool> shown{false};  ///< The program knows that it has the message.
  std::mutex data_mutex;           ///< Several threads may wait for one request.
  std::shared_ptr<std::byte[]> data;
  Flight* next = nullptr;
};

/// Each thread keeps some, so that a post allocates nothing.
class SpareFlights {
 public:
  static Flight* take() {
    List& spare = list();
    if (spare.first == nullptr) return fresh();
    ++spare.room;
    return std::exchange(spare.first, spare.first->next);
  }

  static void give(Flight* flight) noexcept {
    List& spare = list();
    if (spare.room == 0) return delete flight;
    --spare.room;
    flight->next = std::exchange(spare.first, flight);
  }

 private:
  /// It has no destructor, so it can be used during the thread's exit.
  struct List {
    Flight* first = nullptr;
    unsigned room = 0;
  };

  static List& list() {
    thread_local List spare;
    return spare;
  }

  [[gnu::noinline]] static Flight* fresh() {
    struct Keeper {
      Keeper() { list().room = 1024; }
      ~Keeper() {
        while (list().first != nullptr) delete std::exchange(list().first, list().first->next);
        list().room = 0;
      }
    };
    thread_local const Keeper keeper;
    return new Flight;
  }
};

inline sennit_numbers numbers_of(const Numbers& numbers) {
  return numbers.is_list() ? sennit_numbers{numbers.all().data(), 0, 1}
                           : sennit_numbers{nullptr, numbers.all()[0], 0};
}

[[noreturn, gnu::cold]] inline void refuse(const Blocks& blocks) {
  using std::to_string;
  const std::size_t count = blocks.local_offsets.all().size();
  const std::size_t remotes = blocks.remote_offsets.all().size();
  throw Error(Errc::invalid_argument,
              remotes != count ? "there are " + to_string(count) + " local offsets and " +
                                     to_string(remotes) + " remote offsets. Give one of each for every block."
              : !blocks.sizes ? to_string(count) + " blocks need sizes: one for each, or one for all"
                              : "there are " + to_string(blocks.sizes->all().size()) + " sizes for " +
                                    to_string(count) + " blocks. Give one for each, or one number for all.");
}

/// A write only reads through `local`.
[[gnu::always_inline]] inline sennit_blocks unchecked_blocks_of(const sennit_remote* remote,
                                                                ConstBuffer local, const Blocks& blocks) {
  const std::size_t count = blocks.local_offsets.all().size();
  const std::uint64_t start =
      count == 0 ? 0 : std::min<std::uint64_t>(blocks.local_offsets.all()[0], local.size());
  return {sizeof(sennit_blocks),
          const_cast<std::byte*>(local.data()),
          local.size(),
          remote,
          count,
          numbers_of(blocks.local_offsets),
          numbers_of(blocks.remote_offsets),
          blocks.sizes ? numbers_of(*blocks.sizes) : sennit_numbers{nullptr, local.size() - start, 0}};
}

[[gnu::always_inline]] inline sennit_blocks blocks_of(const sennit_remote* remote, ConstBuffer local,
                                                      const Blocks& blocks) {
  const std::size_t count = blocks.local_offsets.all().size();
  if (blocks.remote_offsets.all().size() != count ||
      (blocks.sizes ? blocks.sizes->is_list() && blocks.sizes->all().size() != count : count > 1)) {
    refuse(blocks);
  }
  return unchecked_blocks_of(remote, local, blocks);
}

class NoticeArgument {
 public:
  explicit NoticeArgument(const Notice& notice)
      : given_(notice.has_value()),
        notice_{notice ? notice->data() : nullptr, notice ? notice->size() : 0, 0} {}
  [[nodiscard]] const sennit_notice* get() const { return given_ ? &notice_ : nullptr; }

 private:
  bool given_;
  sennit_notice notice_;
};

}  // namespace detail

inline const char* version() noexcept { return sennit_version(); }

// Request

template <typename Post>
[[gnu::always_inline]] inline Request Request::start(sennit_endpoint* endpoint, Kind kind,
                                                     Post&& post) noexcept {
  Request request;
  try {
    detail::Flight& flight = *(request.flight_ = detail::SpareFlights::take());
    flight.endpoint = endpoint;
    flight.receives = kind != Kind::acts;
    flight.buffered = kind == Kind::receives_into;
    flight.shown.store(false, std::memory_order_relaxed);
    flight.request.flags = kind == Kind::takes_notification ? SENNIT_LAZY : 0;
    flight.request.value = 0;
    detail::check(post(&flight.request));
  } catch (const Error& error) {
    request = Request(error);
  } catch (const std::exception&) {
    request = Request(detail::error_of(SENNIT_EXHAUSTED));
  }
  return request;
}

inline sennit_request* Request::get() const noexcept {
  return flight_ == nullptr ? nullptr : &flight_->request;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the result has a value.
inline Result<Status> Request::wait(Timeout timeout) noexcept {
  if (refusal_) return *refusal_;
  const sennit_status status = flight_ == nullptr ? SENNIT_OK : sennit_wait(get(), timeout.count());
  if (flight_ != nullptr && status != SENNIT_TIMED_OUT) flight_->shown.store(true, std::memory_order_relaxed);
  return status == SENNIT_OK ? success() : detail::error_of(status);
}

/// Filled in place, since a copy would load in wide words what was just stored in narrow ones.
// NOLINTNEXTLINE(bugprone-exception-escape): the result has a value.
[[gnu::always_inline]] inline Result<Status> Request::success() noexcept {
  Result<Status> result(std::in_place);
  Status& status = result.value();
  status.size = flight_ == nullptr ? size_ : flight_->request.size;
  status.tag = flight_ == nullptr ? tag_ : flight_->request.tag;
  if (flight_ == nullptr) return result;
  status.value = flight_->request.value;
  if (!flight_->receives) return result;
  status.source = Peer(flight_->endpoint, flight_->request.peer);
  if (flight_->buffered) return result;
  try {
    const std::lock_guard lock(flight_->data_mutex);
    if (void* data = sennit_take_data(get())) flight_->data.reset(static_cast<std::byte*>(data), sennit_free);
    status.data = flight_->data;
  } catch (const std::exception&) {
    result = detail::error_of(SENNIT_EXHAUSTED);
  }
  return result;
}

inline bool Request::done() const noexcept {
  if (flight_ == nullptr) return true;
  if (sennit_test(get()) == SENNIT_PENDING) return false;
  if (flight_->buffered) flight_->shown.store(true, std::memory_order_relaxed);
  return true;
}

// NOLINTBEGIN(readability-make-member-function-const): they change what the handle stands for.
inline void Request::cancel() noexcept {
  if (flight_ != nullptr) sennit_cancel(get());
}

inline void Request::abort() noexcept {
  if (flight_ != nullptr && !flight_->shown.load(std::memory_order_relaxed)) sennit_abort(get());
}
// NOLINTEND(readability-make-member-function-const)

inline void Request::release() noexcept {
  if (flight_->receives) abort();
  sennit_release(get());
  flight_->data.reset();
  detail::SpareFlights::give(flight_);
}

// Peer

inline Peer::Peer(sennit_endpoint* endpoint, sennit_peer* peer) noexcept : endpoint_(endpoint), peer_(peer) {
  if (peer != nullptr) sennit_peer_hold(endpoint, peer);
}

inline sennit_peer_info Peer::query() const noexcept {
  sennit_peer_info info{};
  info.struct_size = sizeof info;
  info.name = info.link = info.reason = info.staging = "";
  sennit_peer_query(endpoint_, peer_, &info);
  return info;
}

inline Path Peer::path() const {
  const sennit_peer_info info = query();
  return {info.link, info.reason, info.staging, info.encrypted != 0};
}

inline Statistics Peer::statistics() const noexcept {
  const sennit_peer_info info = query();
  return {info.messages_sent, info.messages_received,   info.bytes_sent,         info.bytes_received,
          info.direct_bytes,  info.device_direct_bytes, info.device_staged_bytes};
}

inline Request Peer::send(ConstBuffer message, std::uint64_t tag) const noexcept {
  if (sennit_try_send(endpoint_, peer_, message.data(), message.size(), tag) == SENNIT_OK)
    return {message.size(), tag};
  return Request::start(endpoint_, Request::Kind::acts, [&](sennit_request* request) {
    return sennit_send(endpoint_, peer_, message.data(), message.size(), tag, request);
  });
}

inline Request Request::receive(sennit_endpoint* endpoint, sennit_peer* from, Buffer into,
                                Match match) noexcept {
  return start(endpoint, Kind::receives_into, [&](sennit_request* request) {
    return sennit_recv(endpoint, from, into.data(), into.size(), match.tag, match.ignore, request);
  });
}

inline Request Request::receive(sennit_endpoint* endpoint, sennit_peer* from, Kind kind,
                                Match match) noexcept {
  return start(endpoint, kind, [&](sennit_request* request) {
    const auto post = kind == Kind::takes_notification ? sennit_recv_notification : sennit_recv_any_size;
    return post(endpoint, from, match.tag, match.ignore, request);
  });
}

inline Request Peer::recv(Buffer into, Match match) const noexcept {
  return Request::receive(endpoint_, peer_, into, match);
}

inline Request Peer::recv_message(Match match) const noexcept {
  return Request::receive(endpoint_, peer_, Request::Kind::receives_whole, match);
}

inline Request Peer::notification() const noexcept {
  return Request::receive(endpoint_, peer_, Request::Kind::takes_notification, any_tag);
}

inline Request Peer::notify(ConstBuffer notice) const noexcept {
  return Request::start(endpoint_, Request::Kind::acts, [&](sennit_request* request) {
    return sennit_notify(endpoint_, peer_, detail::NoticeArgument(notice).get(), request);
  });
}

inline Result<Remote> Peer::attach(ConstBuffer handle, Timeout timeout) const noexcept {
  return detail::caught<Result<Remote>>([&] {
    const Timeout longest = timeout == forever ? std::chrono::seconds(2) : timeout;
    sennit_remote* attached = nullptr;
    detail::check(sennit_attach(endpoint_, peer_, handle.data(), handle.size(), longest.count(), &attached));
    Remote remote;
    remote.remote_.reset(attached, sennit_remote_free);
    return remote;
  });
}

// Region, Transfer and Remote

inline sennit_region_info Region::query() const noexcept {
  sennit_region_info info{};
  info.struct_size = sizeof info;
  if (region_) sennit_region_query(region_.get(), &info);
  return info;
}

inline Request Transfer::post(Notice notify) const noexcept {
  return Request::start(nullptr, Request::Kind::acts, [&](sennit_request* request) {
    return sennit_transfer_post(transfer_.get(), detail::NoticeArgument(notify).get(), request);
  });
}

inline Request Remote::move(sennit_direction direction, ConstBuffer local, const Blocks& blocks,
                            const Notice& notify) const noexcept {
  if (!notify && blocks.local_offsets.all().size() == 1 && blocks.remote_offsets.all().size() == 1 &&
      (!blocks.sizes || blocks.sizes->all().size() == 1)) {
    const sennit_blocks one = detail::unchecked_blocks_of(remote_.get(), local, blocks);
    if (sennit_try_move(direction, &one) == SENNIT_OK)
      return {blocks.sizes ? blocks.sizes->all()[0] : one.sizes.first, 0};
  }
  return Request::start(nullptr, Request::Kind::acts, [&](sennit_request* request) {
    const sennit_blocks list = detail::blocks_of(remote_.get(), local, blocks);
    return sennit_move(direction, &list, 1, detail::NoticeArgument(notify).get(), request);
  });
}

inline Result<Transfer> Remote::prepare(sennit_direction direction, ConstBuffer local,
                                        const Blocks& blocks) const noexcept {
  return detail::caught<Result<Transfer>>([&] {
    const sennit_blocks list = detail::blocks_of(remote_.get(), local, blocks);
    sennit_transfer* prepared = nullptr;
    detail::check(sennit_prepare(direction, &list, 1, &prepared));
    Transfer transfer;
    transfer.transfer_.reset(prepared, sennit_transfer_free);
    return transfer;
  });
}

inline Request Remote::atomic(sennit_operator operation, std::uint64_t offset, std::uint64_t operand,
                              std::uint64_t expected) const noexcept {
  return Request::start(nullptr, Request::Kind::acts, [&](sennit_request* request) {
    return sennit_atomic(remote_.get(), operation, offset, operand, expected, request);
  });
}

// Endpoint

inline Result<Endpoint> Endpoint::open(const Options& options) noexcept {
  return detail::caught<Result<Endpoint>>([&] {
    using Question = std::function<bool()>;
    std::vector<const char*> settings;
    for (const auto& [name, value] : options.settings)
      settings.insert(settings.end(), {name.c_str(), value.c_str()});
    settings.push_back(nullptr);
    auto question = options.interrupted ? std::make_unique<Question>(options.interrupted) : nullptr;
    sennit_options chosen{};
    chosen.struct_size = sizeof chosen;
    if (options.thread_safe) chosen.flags |= SENNIT_THREAD_SAFE;
    if (!options.automatic_progress) chosen.flags |= SENNIT_MANUAL_PROGRESS;
    chosen.listen = options.listen.c_str();
    chosen.name = options.name.c_str();
    chosen.settings = settings.data();
    if (question)
      chosen.interrupted = [](void* context) { return (*static_cast<Question*>(context))() ? 1 : 0; };
    chosen.free_context = [](void* context) { delete static_cast<Question*>(context); };
    chosen.context = question.get();
    sennit_endpoint* opened = nullptr;
    detail::check(sennit_open(&chosen, &opened));
    static_cast<void>(question.release());
    Endpoint endpoint;
    endpoint.endpoint_.reset(opened);
    return endpoint;
  });
}

inline Result<Peer> Endpoint::connect(std::string_view address, Timeout timeout) const noexcept {
  return detail::caught<Result<Peer>>([&] {
    sennit_request request = SENNIT_REQUEST_INIT;
    const std::unique_ptr<sennit_request, detail::Deleter<sennit_release>> held(&request);
    detail::check(sennit_connect(get(), std::string(address).c_str(), timeout.count(), &request));
    detail::check(sennit_wait(&request, SENNIT_FOREVER));
    return Peer(get(), request.peer);
  });
}

inline std::vector<Peer> Endpoint::peers() const {
  for (std::size_t capacity = 16;;) {
    std::vector<sennit_peer*> held(capacity);
    std::vector<Peer> peers;
    peers.reserve(capacity);
    const std::size_t count = sennit_peers(get(), held.data(), capacity);
    for (std::size_t i = 0; i < std::min(count, capacity); ++i) {
      peers.emplace_back(get(), held[i]);
      sennit_peer_release(get(), held[i]);
    }
    if (count <= capacity) return peers;
    capacity = 2 * count;
  }
}

inline Result<Region> Endpoint::region_of(sennit_status status, sennit_region* const& made) noexcept {
  if (status != SENNIT_OK) return detail::error_of(status);
  Region region;
  region.region_.reset(made);
  return region;
}

inline Result<Region> Endpoint::register_memory(Buffer memory) const noexcept {
  sennit_region* made = nullptr;
  return region_of(sennit_register(get(), memory.data(), memory.size(), 0, &made), made);
}

inline Result<Region> Endpoint::register_read_only(ConstBuffer memory) const noexcept {
  sennit_region* made = nullptr;
  return region_of(
      sennit_register(get(), const_cast<std::byte*>(memory.data()), memory.size(), SENNIT_READ_ONLY, &made),
      made);
}

inline Result<Region> Endpoint::allocate(std::size_t size, Device device, bool read_only) const noexcept {
  sennit_region* made = nullptr;
  return region_of(sennit_allocate_with(get(), size, static_cast<sennit_memory>(device.kind), device.index,
                                        read_only ? SENNIT_READ_ONLY : 0, &made),
                   made);
}

inline Result<std::monostate> Endpoint::follow_stream(ConstBuffer memory, void* stream) const noexcept {
  const sennit_status status = sennit_follow_stream(get(), memory.data(), memory.size(), stream);
  return status == SENNIT_OK ? Result<std::monostate>(std::in_place) : detail::error_of(status);
}

inline Result<int> Endpoint::descriptor() const noexcept {
  int descriptor = -1;
  const sennit_status status = sennit_descriptor(get(), &descriptor);
  return status == SENNIT_OK ? Result<int>(int{descriptor}) : detail::error_of(status);
}

}  // namespace sennit
