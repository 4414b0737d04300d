// "strict", a libfabric provider that stands in for RDMA NICs within one process and notes every rule that
// its caller breaks. A test links it for these controls; libfabric loads it from FI_PROVIDER_PATH.
//
// Each profile is a fabric, so FI_SENNIT_RAIL selects it as it selects efa-direct:
//
//   strict-efa               any size, no order, local registration, an event queue
//   strict-efa-direct        no order, 8 KiB sends, FI_CONTEXT2, RMA only from known addresses
//   strict-efa-direct-plain  the same without RMA, and with nothing to sleep on
//   strict-cxi               8-byte keys that are cached, addresses that repeat, offsets, bound regions
//   strict-cxi-keyed         the same with the caller's 32-bit keys
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace strict {

constexpr std::size_t most_nics = 4;

/// How a NIC treats device memory.
enum class Gpu {
  reached,
  not_offered,    ///< It has no FI_HMEM.
  bounced,        ///< It has FI_HMEM, but refuses FI_HMEM_P2P_REQUIRED.
  refused,        ///< Registration fails.
  no_descriptor,  ///< Registration succeeds, with no descriptor or key.
};

/// NIC n is the domain "nicN", at PCI address 0000:(0x10 * (n + 1) + 1):00.0.
struct Nic {
  bool opens = true;
  int network = 0;             ///< NICs on different networks lose what they send each other.
  bool drops_packets = false;  ///< Its sends succeed and go nowhere.
  bool fails_sends = false;    ///< Its sends end in errors.
  int fails_next = 0;          ///< So many of its next sends do.
  bool holds_reads = false;    ///< Its reads and writes make no progress.
  bool reads_words = false;    ///< Except for those of one word.
  bool fails_reads = false;
  bool down = false;             ///< Nothing reaches it or leaves it, and nothing says so.
  bool queue_is_broken = false;  ///< fi_cq_read fails.

  std::size_t reads_held = 0;
  std::size_t packets_lost = 0;
  std::size_t bytes_sent = 0;
  std::size_t bytes_read = 0;
  std::size_t bytes_written = 0;
  std::size_t domains = 0;  ///< How often it has been opened.
};

struct State {
  std::size_t nic_count = 1;
  std::array<Nic, most_nics> nics;
  Gpu gpu = Gpu::reached;
  std::size_t read_limit = std::size_t{1} << 30;
  bool refuses_host_buffers = false;  ///< As when the limit on locked memory is reached.
  bool caches_keys = false;    ///< As on verbs, a closed region stays in a cache, unless it was told not to.
  bool always_caches = false;  ///< Even then.
  /// As on efa without RDMA reads: a refused read never ends, and is an error on the target's event queue.
  bool emulates_reads = false;
  /// As on tcp: if two endpoints' first packets to each other cross, the connection is made anew without
  /// them.
  bool connects_on_first_send = false;

  bool lacks_direct_rma = false;  ///< efa-direct has no RMA, as on the older instances.
  std::size_t fails_call = 0;     ///< The call that many from now fails, of those that can.
  bool has_ip = false;  ///< As on RoCE, a NIC has an address in its network. That of 0 is the test host's.
  bool is_software = false;  ///< As tcp, it describes no NIC.

  std::vector<std::string> violations;
  std::size_t largest_send = 0;
  std::size_t largest_read = 0;
  std::size_t accesses = 0;
  std::size_t doorbells = 0;      ///< Reads and writes with no FI_MORE.
  std::size_t deepest_queue = 0;  ///< The most operations that one endpoint had under way.
  std::size_t queue_places = 0;   ///< Of all endpoints that were opened, in both directions.
  std::size_t sleeps = 0;         ///< Calls of fi_trywait.
  std::size_t overtaken = 0;      ///< Packets that arrived before an earlier one.
  std::size_t unexpected = 0;     ///< Times that a packet found no receive posted.
  std::size_t crossed = 0;        ///< First packets that were lost because they crossed.
  std::size_t events = 0;         ///< Errors that were put on an event queue.
  std::size_t events_taken = 0;
  std::size_t live_objects = 0;
  std::size_t live_regions = 0;
  std::size_t registrations = 0;
  std::size_t device_registrations = 0;
  std::size_t dmabuf_registrations = 0;
};

/// Calls `visit` under the provider's lock. In a process that has never called this, nobody would read
/// `violations`, so a broken rule aborts it.
__attribute__((visibility("default"))) void with_state(const std::function<void(State&)>& visit);

inline State snapshot() {
  State copy;
  with_state([&](const State& state) { copy = state; });
  return copy;
}

}  // namespace strict
