// Endpoints for tests and benchmarks, through libfabric's public API alone.
// A call that fails, or a wait that outlasts `patience`, throws std::runtime_error.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace sennit::test {

constexpr int patience_ms = 30'000;
constexpr std::uint64_t remote_access = FI_REMOTE_READ | FI_REMOTE_WRITE;

struct Close {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <typename Object>
using Owned = std::unique_ptr<Object, Close>;

/// Throws if the result of a libfabric call is negative.
void check(ssize_t result, const char* call);

/// Bytes that differ for each seed and do not repeat.
std::string pattern(std::size_t size, std::uint64_t seed = 1);

/// A context that stands for a number. The provider asks for no mode bits, so it may not follow it.
inline void* context_of(std::uintptr_t id) { return reinterpret_cast<void*>(id); }

struct Options {
  std::string provider = "sennit";
  std::string links = "shm,tcp";  ///< FI_SENNIT_LINKS while the endpoint opens.
  std::uint64_t caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE | FI_MULTI_RECV;
  fi_threading threading = FI_THREAD_DOMAIN;
  fi_progress progress = FI_PROGRESS_MANUAL;
  int mr_mode = 0;
  std::uint64_t orders = FI_ORDER_SAS;
  std::uint64_t op_flags = 0;  ///< The default for both directions.
  std::uint32_t addr_format = FI_FORMAT_UNSPEC;
  const char* node = nullptr;  ///< With `service` and `info_flags`, the arguments of fi_getinfo.
  const char* service = nullptr;
  std::uint64_t info_flags = 0;
  fi_av_type av_type = FI_AV_TABLE;
  fi_cq_format format = FI_CQ_FORMAT_TAGGED;
  std::size_t queue_size = 0;
  fi_wait_obj wait = FI_WAIT_NONE;
  bool selective = false;
  std::uint64_t counted = 0;  ///< What Node::counter is bound for, such as FI_RECV; 0 for no counter.
};

Owned<fi_info> make_hints(const Options& options);

/// fi_getinfo at this libfabric's version. Null for -FI_ENODATA.
Owned<fi_info> find_info(const fi_info* hints, const Options& options = {});

/// An entry or an error entry of a queue.
struct Completion : fi_cq_err_entry {
  fi_addr_t source = FI_ADDR_NOTAVAIL;
  std::string text;  ///< From fi_cq_strerror.

  [[nodiscard]] std::uintptr_t id() const { return reinterpret_cast<std::uintptr_t>(op_context); }
};

/// The optional arguments of an operation.
struct With {
  std::uintptr_t id = 0;  ///< The context.
  bool tagged = true;
  std::uint64_t tag = 0;
  std::uint64_t ignore = 0;
  std::uint64_t data = 0;
  std::uint64_t flags = FI_COMPLETION;
  void* descriptor = nullptr;
};

/// One endpoint with its own fabric, domain, address vector and queue.
///
/// A wait polls this node and every other that was opened on the same thread, so one thread can play all
/// sides. detach() takes a node out of that set, to be left idle or given to another thread.
class Node {
 public:
  explicit Node(const Options& wanted = {});
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  void detach();

  /// A further endpoint on this node's address vector and queue.
  [[nodiscard]] Owned<fid_ep> open_endpoint() const;
  [[nodiscard]] std::string address() const { return address_of(*endpoint); }
  static std::string address_of(fid_ep& endpoint);
  [[nodiscard]] fi_addr_t insert(const std::string& address) const;
  [[nodiscard]] fi_addr_t insert(const Node& peer) const { return insert(peer.address()); }

  /// Moves what the queue holds to `completions`.
  void poll();
  void until(const std::function<bool()>& done, const char* what);
  /// The oldest completion, good or bad.
  Completion next();
  /// The oldest completion with that context, good or bad.
  Completion take(std::uintptr_t id);
  /// Takes that many completions, and throws if one is an error.
  void complete(std::size_t count = 1);

  /// Repeats a call while it gives -FI_EAGAIN.
  void post(const std::function<ssize_t()>& call);
  void send(fi_addr_t to, std::string_view bytes, const With& with = {});
  void receive(fi_addr_t from, std::span<char> room, const With& with = {});
  void write(fi_addr_t to, std::string_view bytes, std::uint64_t at, std::uint64_t key,
             const With& with = {});
  void read(fi_addr_t from, std::span<char> room, std::uint64_t at, std::uint64_t key, const With& with = {});

  Options options;
  Owned<fi_info> info;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;
  Owned<fid_av> av;
  Owned<fid_cq> queue;
  Owned<fid_cntr> counter;
  Owned<fid_ep> endpoint;
  std::deque<Completion> completions;
};

/// Registered bytes, which start as dots.
struct Region {
  Region(Node& node, std::size_t size, std::uint64_t key, std::uint64_t access = remote_access,
         std::uint64_t flags = 0);

  std::string bytes;
  Owned<fid_mr> mr;
};

/// One end of a socket between a Process and its parent.
class Pipe {
 public:
  explicit Pipe(int descriptor = -1) : descriptor_(descriptor) {}
  void say(std::string_view text = "go") const;
  std::string hear() const;

 protected:
  int descriptor_;
};

/// A forked child, killed if it is still there at the end. Make it before this process opens a Node.
class Process : public Pipe {
 public:
  explicit Process(const std::function<void(const Pipe& parent)>& body);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  [[nodiscard]] pid_t id() const { return id_; }
  /// Waits for its end. True if the body returned without throwing.
  bool succeeded();

 private:
  pid_t id_ = 0;
};

/// Tells the other end this node's address, and inserts the one that it tells.
fi_addr_t meet(Node& node, const Pipe& pipe);

}  // namespace sennit::test
