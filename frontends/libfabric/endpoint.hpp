#pragma once

#include "libfabric/completion_queue.hpp"
#include "libfabric/counter.hpp"
#include "libfabric/limits.hpp"
#include "libfabric/open_mpi.hpp"

namespace sennit::provider {

class AddressVector;

extern fi_ops_msg message_operations;
extern fi_ops_tagged tagged_operations;
extern fi_ops_rma rma_operations;
extern fi_ops_atomic atomic_operations;
int query_atomic(fid_domain* domain, fi_datatype datatype, fi_op operation, fi_atomic_attr* attributes,
                 std::uint64_t flags);

/// A request's cookie is the flags of its completion entry, and these two, which the entry does not get.
namespace cookie {
constexpr std::uint64_t report = FI_COMPLETION;  ///< Success is written to the queue too.
constexpr std::uint64_t uncounted = FI_PEEK;
}  // namespace cookie

/// What a call's flags mean to the engine and to the completion.
struct Manner {
  std::uint32_t options = 0;
  std::uint64_t cookie = 0;
};

class Endpoint final : public Object<Endpoint, fid_ep>, public ListHook<>, engine::Listener {
 public:
  Endpoint(Domain& domain, const fi_info& info, void* context);
  ~Endpoint();

  /// Closes the workers that the program left open, whose threads must not outlive this library.
  static void stop_all();

  int bind(::fid* other, std::uint64_t flags);
  int control(int command, void* argument);
  int get_name(void* name, std::size_t* size) const;
  int get_option(int name, void* value, std::size_t* size);
  int set_option(int name, const void* value, std::size_t size);

  [[nodiscard]] runtime::Worker& worker() const { return *worker_; }
  void forget(const memory::Region& region);
  /// For one of device memory.
  void open(const memory::Region& region);
  void recall(const memory::Region& region);
  /// Reading the counter makes progress here from now on.
  void drive_from(Counter& counter);
  // These two need a visit.
  void add_peer(fi_addr_t index, const wire::Address& address);
  void remove_peer(fi_addr_t index);

  /// `kind` holds the flags of the completion entry.
  [[nodiscard]] Manner transmit_manner(std::uint64_t kind, std::uint64_t flags) const {
    return {options_of(flags) | order_of(kind), kind | ((flags | transmit_.always) & cookie::report)};
  }
  /// For the calls that take no flags.
  [[nodiscard]] Manner transmit_manner(std::uint64_t kind) const {
    return {default_options_ | order_of(kind),
            kind | ((transmit_.flags | transmit_.always) & cookie::report)};
  }
  [[nodiscard]] Manner inject_manner(std::uint64_t kind) const {
    return {engine::option::inject | order_of(kind), kind};
  }
  [[nodiscard]] Manner receive_manner(std::uint64_t kind, std::uint64_t flags) const {
    const bool multiple = (flags & FI_MULTI_RECV) != 0 && (kind & FI_MSG) != 0;
    return {multiple ? engine::option::multiple : 0, kind | ((flags | receive_.always) & cookie::report)};
  }
  [[nodiscard]] Manner receive_manner(std::uint64_t kind) const {
    return receive_manner(kind, receive_.flags);
  }

  /// Only an endpoint with FI_HMEM looks at descriptors, since programs may leave anything in unneeded ones.
  [[nodiscard]] void* first_descriptor(void** descriptors, std::size_t count) const {
    return devices_ && descriptors != nullptr && count > 0 ? descriptors[0] : nullptr;
  }

  /// Checks the request against the limits, names its peer, and has `post(engine)` hand it over.
  template <typename Post>
  ssize_t transmit(engine::Request& request, fi_addr_t destination, Post&& post) {
    const std::size_t most =
        (request.options & engine::option::inject) != 0 ? limit::inject_size : limit::message_size;
    if (request.size > most) [[unlikely]]
      return -FI_EMSGSIZE;
    return submit(request, transmit_, true, destination, post);
  }

  template <typename Post>
  ssize_t receive(engine::Request& request, fi_addr_t source, Post&& post) {
    return submit(request, receive_, directed_ && source != FI_ADDR_UNSPEC, source, post);
  }

 private:
  struct Side {
    int refusal = -FI_EOPBADSTATE;  ///< 0 once it can be used.
    std::uint64_t flags = 0;        ///< The default for calls that take none.
    std::uint64_t always = 0;       ///< cookie::report, unless completions are selective.
    Completions* completions = nullptr;
    Use<CompletionQueue> queue;
  };

  static constexpr std::array<std::uint64_t, 6> counted{FI_SEND,  FI_RECV,        FI_READ,
                                                        FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};

  static std::uint32_t options_of(std::uint64_t flags) {
    namespace option = engine::option;
    const auto bit = [&](std::uint64_t flag, std::uint32_t meaning) {
      return (flags & flag) != 0 ? meaning : 0;
    };
    return bit(FI_REMOTE_CQ_DATA, option::has_data) | bit(FI_INJECT, option::inject) |
           bit(FI_MORE, option::more) | bit(FI_TRANSMIT_COMPLETE, option::on_arrival) |
           bit(FI_DELIVERY_COMPLETE, option::on_delivery) | bit(FI_MATCH_COMPLETE, option::on_match) |
           bit(FI_FENCE, option::after_all);
  }

  [[nodiscard]] std::uint32_t order_of(std::uint64_t kind) const {
    return (kind & FI_SEND) != 0     ? send_order_
           : (kind & FI_ATOMIC) != 0 ? atomic_order_
           : (kind & FI_READ) != 0   ? read_order_
                                     : write_order_;
  }

  template <typename Post>
  ssize_t submit(engine::Request& request, const Side& side, bool named, fi_addr_t address,
                 Post& post) noexcept {
    if (side.refusal != 0) [[unlikely]]
      return side.refusal;
    try {
      const runtime::Worker::Post entry(*worker_);
      if (named) {
        if (address >= peers_.size() || peers_[address] == nullptr) [[unlikely]]
          return -FI_EINVAL;
        request.peer = peers_[address];
      }
      const Errc result = post(worker_->engine());
      return result == Errc::ok ? 0 : refuse(result);
    } catch (...) {
      return report_exception();
    }
  }

  ssize_t refuse(Errc reason);
  int bind_queue(CompletionQueue& queue, std::uint64_t flags);
  int bind_counter(Counter& counter, std::uint64_t flags);
  int enable();
  int set_peer_to_peer(const void* value, std::size_t size);
  void on_complete(const engine::Completion& completion) override;
  void on_access(const engine::Access& access) override;
  void complete_rarely(const engine::Completion& completion);
  /// Writes an error entry that belongs to no operation.
  void report_loss(const Error& reason);
  void count(std::uint64_t flags, bool failed);

  runtime::Worker::Pointer worker_;
  std::vector<engine::Peer*> peers_;  ///< By fi_addr_t.
  bool directed_;
  bool devices_;
  OpenMpi open_mpi_;
  bool counts_ = false;  ///< Some counter is bound.
  std::uint32_t default_options_ = 0;
  std::uint32_t send_order_ = 0;
  std::uint32_t read_order_ = 0;
  std::uint32_t write_order_ = 0;
  std::uint32_t atomic_order_ = 0;
  Side transmit_;
  Side receive_;

  const Use<Domain> domain_;
  const std::uint64_t caps_;
  int peer_to_peer_ = FI_HMEM_P2P_ENABLED;
  std::array<Use<Counter>, counted.size()> counters_;
  Use<AddressVector> vector_;
};

/// Gives the request its buffers. False if there are more than the limit.
inline bool describe_buffers(engine::Request& request, const iovec* segments, std::size_t count) {
  if (count > limit::segments) return false;
  request.segments = {segments, count};
  request.size = count == 1 ? segments->iov_len : memory::total_size(request.segments);
  return true;
}

}  // namespace sennit::provider
