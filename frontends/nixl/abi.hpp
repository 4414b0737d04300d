// The binary interface between NIXL and a back end, in the releases that release.hpp names. NIXL packages no
// headers, so this is Sennit's own declaration of it: only the order and types of members count.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace sennit::nixl {

enum class Status : int {
  in_progress = 1,
  ok = 0,
  invalid = -2,
  failed = -3,
  not_found = -4,
  not_allowed = -6,
  not_supported = -9,
  disconnected = -10,  ///< From a post or a check, it tells the program to load the peer again.
  canceled = -11,
};

enum class Memory : int { host = 0, device = 1 };
enum class Operation : int { read = 0, write = 1 };

using Options = std::unordered_map<std::string, std::string>;
/// Pairs of the sending agent's name and the bytes.
using Notifications = std::vector<std::pair<std::string, std::string>>;

struct Creation {
  std::string agent;
  std::string back_end;
  const Options* options;
  bool progress_thread;
  std::uint64_t progress_delay;
  int lock_mode;
  bool telemetry;
};

// The back end's own objects. NIXL only keeps pointers to them.
struct Region;
class Transfer;

struct Registration {
  std::uintptr_t address;
  std::size_t size;
  std::uint64_t device;
  std::string handle;  ///< Of a peer's region, what its get_public_data() gave.
};

struct Descriptor {
  std::uintptr_t address;
  std::size_t size;
  std::uint64_t device;
  Region* region;
};

struct Descriptors {
  const void* table;
  Memory kind;
  std::vector<Descriptor> all;
};

struct PostOptions {
  std::string notification;
  bool notifies;
  std::string custom;
};

/// The methods have NIXL's names, by which a test compares their order with that in NIXL's own back end.
class BackEnd {
 public:
  explicit BackEnd(const Creation& creation)
      : name(creation.back_end), options(*creation.options), agent(creation.agent) {}
  virtual ~BackEnd() = default;

  virtual bool supports_remote() const { return true; }
  virtual bool supports_local() const { return true; }
  virtual bool supports_notif() const { return true; }
  virtual std::vector<Memory> get_supported_mems() const { return memories(); }
  virtual Status register_mem(const Registration& memory, const Memory& kind, Region*& region) = 0;
  virtual Status deregister_mem(Region* region) = 0;
  virtual Status connect(const std::string& peer) = 0;
  virtual Status disconnect(const std::string& peer) = 0;
  virtual Status unload_md(Region* region) = 0;
  virtual Status prep_xfer(const Operation& operation, const Descriptors& local, const Descriptors& remote,
                           const std::string& peer, Transfer*& transfer, const PostOptions* post) = 0;
  virtual Status post_xfer(const Operation& operation, const Descriptors& local, const Descriptors& remote,
                           const std::string& peer, Transfer*& transfer, const PostOptions* post) = 0;
  virtual Status check_xfer(Transfer* transfer) = 0;
  virtual Status release_req_h(Transfer* transfer) = 0;
  // For transfers that GPU kernels start, of remote and of local memory.
  virtual Status prep_mem_view(const void*, void*&, const PostOptions*) { return Status::not_supported; }
  virtual Status prep_mem_view(const Descriptors&, void*&, const PostOptions*) {
    return Status::not_supported;
  }
  virtual void release_mem_view(void*) {}
  virtual Status get_public_data(const Region* region, std::string& handle) = 0;
  virtual Status get_conn_info(std::string& address) = 0;
  virtual Status load_remote_conn_info(const std::string& peer, const std::string& address) = 0;
  virtual Status load_remote_md(const Registration& memory, const Memory& kind, const std::string& peer,
                                Region*& region) = 0;
  virtual Status load_local_md(Region* registered, Region*& region) = 0;
  virtual Status get_notifs(Notifications& notifications) = 0;
  virtual Status gen_notif(const std::string& peer, const std::string& bytes) = 0;
  // Their arguments are left out, since the caller both passes and removes them.
  virtual Status query_mem() { return Status::not_supported; }
  virtual Status estimate_xfer_cost() { return Status::not_supported; }

  static std::vector<Memory> memories() { return {Memory::host, Memory::device}; }

  // NIXL reads these itself.
  const std::string name;
  const Options options;
  std::vector<std::array<std::uint64_t, 2>> events;
  std::mutex events_mutex;
  const bool creation_failed = false;
  const std::string agent;
  const bool records_events = false;
};

/// What nixl_plugin_init() points to.
struct Plugin {
  int interface_version;
  BackEnd* (*create)(const Creation* creation);
  void (*destroy)(BackEnd* back_end);
  const char* (*name)();
  const char* (*version)();
  Options (*default_options)();
  std::vector<Memory> (*memories)();
};

}  // namespace sennit::nixl
