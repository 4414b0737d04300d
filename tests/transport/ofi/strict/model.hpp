// The provider's objects. Every entry point takes the one lock. A call that is left null is one that not
// every NIC has, so a caller that makes it crashes.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <set>

#include "strict.hpp"

namespace strict {

struct Profile {
  const char* name;
  std::uint64_t mode;
  int mr_mode;
  bool rma;
  std::size_t send_limit;
  std::size_t inject_limit;
  bool size_options;  ///< fi_getopt gives the limits. max_msg_size is then the larger of the two.
  bool ordered;
  bool sleeps;            ///< It has FI_WAIT_FD, unless it has opened its own shared memory.
  bool own_shm;           ///< It opens shared memory of its own unless told not to.
  bool reads_need_entry;  ///< The reader must be in the target's address vector.
  bool needs_events;      ///< It aborts on an error of its own if the endpoint has no event queue.
  bool keeps_keys;        ///< A key works until its endpoint closes.
};

/// What efa offers. It registers a packet for each place that the caller leaves.
constexpr std::size_t queue_depth = 8192;

/// As long as EFA's, and never the same twice.
struct Address {
  std::uint64_t number;
  std::uint64_t filler[3];
};

struct Object {
  Object();
  virtual ~Object();
};

struct Fabric : Object, fid_fabric {
  const Profile* profile;
  std::size_t children = 0;
};

struct Domain : Object, fid_domain {
  Fabric* fabric;
  const Profile* profile;
  std::size_t nic;
  std::uint64_t caps;
  std::size_t children = 0;
  bool key_cache = false;
  std::set<std::uint64_t> free_numbers;  ///< Of closed endpoints, where the driver gives them out again.
};

struct Queue : Object, fid_cq {
  Domain* domain;
  std::size_t size;
  int signal = -1;
  std::size_t users = 0;
  std::deque<fi_cq_err_entry> entries;
  std::size_t unseen = 0;  ///< As on verbs, an inject holds an entry until the queue is next read.
};

struct Events : Object, fid_eq {
  Fabric* fabric;
  std::size_t users = 0;
  std::deque<int> errors;
};

struct Vector : Object, fid_av {
  Domain* domain;
  std::size_t users = 0;
  std::map<fi_addr_t, std::uint64_t> entries;
};

struct Endpoint;

/// What a NIC knows of a region.
struct Window {
  const Domain* domain;
  const Endpoint* endpoint = nullptr;
  std::byte* start;
  std::size_t size;
  std::uint64_t access;
  fi_hmem_iface memory;
  std::uint64_t key;
  bool enabled;
  bool cached;
};

struct Region : Object, fid_mr {
  Domain* domain;
  std::uintptr_t number;  ///< The descriptor.
};

struct Work {
  enum class Kind { send, inject, receive, read, write } kind;
  std::byte* buffer;
  std::size_t size;
  void* descriptor;
  void* context;
  std::uint64_t peer = 0;
  std::uint64_t address = 0;
  std::uint64_t key = 0;
  std::vector<std::byte> copy;  ///< Of what is sent, as it was when posted.
  bool forgotten = false;       ///< A read that its target will never answer.
  std::uint64_t flags = 0;

  [[nodiscard]] bool is_access() const { return kind == Kind::read || kind == Kind::write; }
};

struct Endpoint : Object, fid_ep {
  Domain* domain;
  std::uint64_t number;
  Queue* queue = nullptr;
  Vector* vector = nullptr;
  Events* events = nullptr;
  std::set<std::uint64_t> connected;
  bool completes_on_arrival = false;  ///< Without FI_TRANSMIT_COMPLETE, a send ends once it is copied.
  bool enabled = false;
  bool shared_memory = true;
  std::size_t regions = 0;
  std::size_t transmit_depth;
  std::size_t receive_depth;
  std::list<Work> outgoing;
  std::deque<Work> receives;
};

struct World : State {
  std::mutex mutex;
  bool watched = false;
  std::mt19937 random{1};
  std::uint64_t last_number = 0;
  std::map<std::uint64_t, Endpoint*> endpoints;
  std::map<std::uintptr_t, Window> windows;  ///< By descriptor.
  std::map<std::pair<const Domain*, std::uint64_t>, std::uintptr_t> keys;
  std::vector<Window> cached;
  std::set<void*> contexts;  ///< Of the operations that have not been reported yet.
};

World& world();
const Profile* profile_named(std::string_view name);
int open_fabric(fi_fabric_attr* attributes, fid_fabric** result, void* context);

/// Notes a broken rule, and returns the error to answer with.
int violation(const std::string& rule, int error = FI_EINVAL);

/// Counts State::fails_call down. True for the call that is to fail.
inline bool is_doomed() { return world().fails_call > 0 && --world().fails_call == 0; }

/// Whether this thread has one. cxi asks the driver about each region, which needs it.
bool has_cuda_context();
/// Where a NIC finds device memory; null for host memory.
std::byte* device_alias(const void* address, std::size_t size, fi_hmem_iface* vendor = nullptr);

/// Moves some of what is posted, in some order, on every NIC: hardware needs no calls to make progress.
void run_wire(bool everything);
void drop_work(Endpoint& endpoint);

extern fi_ops_msg message_calls;
extern fi_ops_rma rma_calls;
extern fi_ops_cq queue_calls;
extern fi_ops_eq event_calls;

}  // namespace strict
