#include "frontends/libfabric/harness.hpp"

#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

namespace sennit::test {
namespace {

thread_local std::vector<Node*> polled;

/// An endpoint's own thread may serve a peer's access. Any call that enters the endpoint puts that in order
/// with this thread's use of the same bytes. So does the way round through the peer, but ThreadSanitizer
/// cannot see it.
void settle() {
#ifdef __SANITIZE_THREAD__
  for (const Node* node : polled) {
    std::size_t value = 0;
    std::size_t size = sizeof value;
    if (node->endpoint)
      fi_getopt(&node->endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &size);
  }
#endif
}

// Before main, since libfabric reads it once and no thread may be reading the environment.
// Other folders stay on the path, behind this build's, for a NIC's double.
[[maybe_unused]] const bool provider_chosen = [] {
  const char* others = std::getenv("FI_PROVIDER_PATH");
  const std::string path =
      others == nullptr ? PROVIDER_FOLDER : std::string("@" PROVIDER_FOLDER ":") + others;
  return setenv("FI_PROVIDER_PATH", path.c_str(), 1) == 0;
}();

/// Calls one of libfabric's functions that give a new object through a pointer.
template <typename Object, typename Open>
Owned<Object> open(const char* call, Open&& open_object) {
  Object* object = nullptr;
  check(open_object(&object), call);
  return Owned<Object>(object);
}

iovec segment_of(std::string_view bytes) { return {const_cast<char*>(bytes.data()), bytes.size()}; }

using TaggedCall = ssize_t (*)(fid_ep*, const fi_msg_tagged*, std::uint64_t);
using UntaggedCall = ssize_t (*)(fid_ep*, const fi_msg*, std::uint64_t);
using RmaCall = ssize_t (*)(fid_ep*, const fi_msg_rma*, std::uint64_t);

void post_message(Node& node, TaggedCall tagged_call, UntaggedCall untagged_call, fi_addr_t peer,
                  iovec segment, With with) {
  const std::size_t count = segment.iov_base == nullptr ? 0 : 1;
  void* context = context_of(with.id);
  const fi_msg_tagged tagged{&segment, &with.descriptor, count,   peer,
                             with.tag, with.ignore,      context, with.data};
  const fi_msg untagged{&segment, &with.descriptor, count, peer, context, with.data};
  node.post([&] {
    return with.tagged ? tagged_call(node.endpoint.get(), &tagged, with.flags)
                       : untagged_call(node.endpoint.get(), &untagged, with.flags);
  });
}

void post_rma(Node& node, RmaCall call, fi_addr_t peer, iovec segment, fi_rma_iov remote, With with) {
  const fi_msg_rma message{&segment, &with.descriptor, 1, peer, &remote, 1, context_of(with.id), with.data};
  node.post([&] { return call(node.endpoint.get(), &message, with.flags); });
}

}  // namespace

void check(ssize_t result, const char* call) {
  if (result < 0) throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

std::string pattern(std::size_t size, std::uint64_t seed) {
  std::string bytes(size + sizeof seed, 0);
  for (std::size_t at = 0; at < size; at += sizeof seed) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    const std::uint64_t word = seed ^ (seed >> 32);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

Owned<fi_info> make_hints(const Options& options) {
  Owned<fi_info> hints(fi_allocinfo());
  hints->caps = options.caps;
  hints->addr_format = options.addr_format;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = options.orders;
  hints->tx_attr->op_flags = options.op_flags;
  hints->rx_attr->op_flags = options.op_flags & FI_COMPLETION;
  hints->domain_attr->threading = options.threading;
  hints->domain_attr->data_progress = options.progress;
  hints->domain_attr->av_type = options.av_type;
  hints->domain_attr->mr_mode = options.mr_mode;
  hints->fabric_attr->prov_name = strdup(options.provider.c_str());
  return hints;
}

Owned<fi_info> find_info(const fi_info* hints, const Options& options) {
  fi_info* found = nullptr;
  const int result =
      fi_getinfo(fi_version(), options.node, options.service, options.info_flags, hints, &found);
  if (result != -FI_ENODATA) check(result, "fi_getinfo");
  return Owned<fi_info>(found);
}

Node::Node(const Options& wanted) : options(wanted) {
  setenv("FI_SENNIT_LINKS", options.links.c_str(), 1);
  info = find_info(make_hints(options).get(), options);
  if (!info) check(-FI_ENODATA, "fi_getinfo");
  fabric =
      open<fid_fabric>("fi_fabric", [&](auto out) { return fi_fabric(info->fabric_attr, out, nullptr); });
  domain = open<fid_domain>("fi_domain",
                            [&](auto out) { return fi_domain(fabric.get(), info.get(), out, nullptr); });
  fi_av_attr av_attr{.type = options.av_type};
  av = open<fid_av>("fi_av_open", [&](auto out) { return fi_av_open(domain.get(), &av_attr, out, nullptr); });
  fi_cq_attr queue_attr{.size = options.queue_size, .format = options.format, .wait_obj = options.wait};
  queue = open<fid_cq>("fi_cq_open",
                       [&](auto out) { return fi_cq_open(domain.get(), &queue_attr, out, nullptr); });
  if (options.counted != 0) {
    fi_cntr_attr attr{.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
    counter = open<fid_cntr>("fi_cntr_open",
                             [&](auto out) { return fi_cntr_open(domain.get(), &attr, out, nullptr); });
  }
  endpoint = open_endpoint();
  polled.push_back(this);
}

Node::~Node() { detach(); }

void Node::detach() { std::erase(polled, this); }

Owned<fid_ep> Node::open_endpoint() const {
  auto opened = open<fid_ep>("fi_endpoint",
                             [&](auto out) { return fi_endpoint(domain.get(), info.get(), out, nullptr); });
  const std::uint64_t flags = FI_TRANSMIT | FI_RECV | (options.selective ? FI_SELECTIVE_COMPLETION : 0);
  check(fi_ep_bind(opened.get(), &av->fid, 0), "binding the address vector");
  check(fi_ep_bind(opened.get(), &queue->fid, flags), "binding the queue");
  if (counter) check(fi_ep_bind(opened.get(), &counter->fid, options.counted), "binding the counter");
  check(fi_enable(opened.get()), "fi_enable");
  return opened;
}

std::string Node::address_of(fid_ep& endpoint) {
  std::array<char, 256> name{};
  std::size_t size = name.size();
  check(fi_getname(&endpoint.fid, name.data(), &size), "fi_getname");
  return {name.data(), size};
}

fi_addr_t Node::insert(const std::string& address) const {
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(av.get(), address.data(), 1, &peer, 0, nullptr) != 1) check(-FI_EINVAL, "fi_av_insert");
  return peer;
}

void Node::poll() {
  for (;;) {
    // Each format is the start of the next, and the error entry is the longest.
    Completion completion{};
    fi_cq_err_entry* entry = &completion;
    const ssize_t result = fi_cq_readfrom(queue.get(), entry, 1, &completion.source);
    if (result == -FI_EAGAIN) return;
    if (result == -FI_EAVAIL) {
      check(fi_cq_readerr(queue.get(), entry, 0), "fi_cq_readerr");
      std::array<char, 512> room{};
      completion.text =
          fi_cq_strerror(queue.get(), entry->prov_errno, entry->err_data, room.data(), room.size());
    } else {
      check(result, "fi_cq_readfrom");
    }
    completions.push_back(std::move(completion));
  }
}

void Node::until(const std::function<bool()>& done, const char* what) {
  if (done()) return settle();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(patience_ms);
  for (unsigned turn = 1;; ++turn) {
    poll();
    for (Node* other : polled) {
      if (other != this) other->poll();
    }
    if (done()) return settle();
    if (turn % 64 != 0) continue;
    if (std::chrono::steady_clock::now() > deadline) check(-FI_ETIMEDOUT, what);
    sched_yield();
  }
}

Completion Node::next() {
  until([&] { return !completions.empty(); }, "waiting for a completion");
  Completion first = std::move(completions.front());
  completions.pop_front();
  return first;
}

Completion Node::take(std::uintptr_t id) {
  const auto find = [&] { return std::ranges::find(completions, id, &Completion::id); };
  until([&] { return find() != completions.end(); }, "waiting for one operation");
  Completion found = *find();
  completions.erase(find());
  return found;
}

void Node::complete(std::size_t count) {
  for (; count > 0; --count) {
    const Completion completion = next();
    if (completion.err != 0) check(-completion.err, ("an operation failed: " + completion.text).c_str());
  }
}

void Node::post(const std::function<ssize_t()>& call) {
  settle();
  ssize_t result = call();
  if (result == -FI_EAGAIN)
    until([&] { return (result = call()) != -FI_EAGAIN; }, "waiting for room to post");
  check(result, "posting");
}

void Node::send(fi_addr_t to, std::string_view bytes, const With& with) {
  post_message(*this, fi_tsendmsg, fi_sendmsg, to, segment_of(bytes), with);
}

void Node::receive(fi_addr_t from, std::span<char> room, const With& with) {
  post_message(*this, fi_trecvmsg, fi_recvmsg, from, {room.data(), room.size()}, with);
}

void Node::write(fi_addr_t to, std::string_view bytes, std::uint64_t at, std::uint64_t key,
                 const With& with) {
  post_rma(*this, fi_writemsg, to, segment_of(bytes), {at, bytes.size(), key}, with);
}

void Node::read(fi_addr_t from, std::span<char> room, std::uint64_t at, std::uint64_t key, const With& with) {
  post_rma(*this, fi_readmsg, from, {room.data(), room.size()}, {at, room.size(), key}, with);
}

Region::Region(Node& node, std::size_t size, std::uint64_t key, std::uint64_t access, std::uint64_t flags)
    : bytes(size, '.'), mr(open<fid_mr>("fi_mr_reg", [&](auto out) {
        return fi_mr_reg(node.domain.get(), bytes.data(), size, access, 0, key, flags, out, nullptr);
      })) {}

void Pipe::say(std::string_view text) const {
  settle();
  if (::send(descriptor_, text.data(), text.size(), MSG_NOSIGNAL) < 0)
    check(-errno, "telling the other process");
}

std::string Pipe::hear() const {
  pollfd waited{descriptor_, POLLIN, 0};
  if (::poll(&waited, 1, patience_ms) != 1) check(-FI_ETIMEDOUT, "hearing the other process");
  std::array<char, 4096> text{};
  const ssize_t size = recv(descriptor_, text.data(), text.size(), 0);
  if (size <= 0) check(-FI_ECONNRESET, "hearing the other process");
  settle();
  return {text.data(), static_cast<std::size_t>(size)};
}

Process::Process(const std::function<void(const Pipe&)>& body) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) check(-errno, "socketpair");
  std::fflush(nullptr);
  id_ = fork();
  if (id_ < 0) check(-errno, "fork");
  close(ends[id_ == 0 ? 0 : 1]);
  descriptor_ = ends[id_ == 0 ? 1 : 0];
  if (id_ != 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body(*this);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "in a child process: %s\n", error.what());
    _exit(1);
  }
  std::fflush(nullptr);
  _exit(0);
}

Process::~Process() {
  if (id_ != 0) {
    kill(id_, SIGKILL);
    waitpid(id_, nullptr, 0);
  }
  close(descriptor_);
}

bool Process::succeeded() {
  int status = -1;
  waitpid(std::exchange(id_, 0), &status, 0);
  return status == 0;
}

fi_addr_t meet(Node& node, const Pipe& pipe) {
  pipe.say(node.address());
  return node.insert(pipe.hear());
}

}  // namespace sennit::test
