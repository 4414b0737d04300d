// Moves small messages between two endpoints on one thread, so that fast_path_test.py can count what each
// costs.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "frontends/libfabric/harness.hpp"

using namespace sennit::test;

namespace {

/// A window of 8-byte messages, with the calls that Open MPI makes.
void send_window(Node& from, fi_addr_t receiver, Node& to, fi_addr_t sender, long window) {
  std::uint64_t bytes = 0;
  std::array<fi_cq_tagged_entry, 64> entries;
  for (long i = 0; i < window; ++i) {
    check(fi_trecv(to.endpoint.get(), &bytes, sizeof bytes, nullptr, sender, 1, 1UL << 40, nullptr),
          "fi_trecv");
  }
  for (long i = 0; i < window; ++i) {
    check(fi_tinjectdata(from.endpoint.get(), &bytes, sizeof bytes, 0, receiver, 1), "fi_tinjectdata");
  }
  // A burst leaves at the sender's next poll, which in a job does not wait for the receiver's.
  if (window > 1) fi_cq_read(from.queue.get(), nullptr, 0);
  for (long received = 0; received < window;) {
    const ssize_t count = fi_cq_read(to.queue.get(), entries.data(), entries.size());
    if (count == -FI_EAGAIN) {
      fi_cq_read(from.queue.get(), nullptr, 0);  // It may have gathered the rest.
      continue;
    }
    check(count, "fi_cq_read");
    received += count;
  }
}

}  // namespace

/// Callgrind counts inside this function, and strace between its two getppid calls.
extern "C" [[gnu::noinline]] void counted(const std::function<void()>& work) {
  getppid();
  work();
  getppid();
}

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: fast_path LINK WINDOW MESSAGES");
  const long window = std::atol(arguments[2]);
  const long messages = std::atol(arguments[3]);
  Node a({.links = arguments[1]});
  Node b({.links = arguments[1]});
  const fi_addr_t to_b = a.insert(b);
  const fi_addr_t to_a = b.insert(a);
  b.receive(to_a, {});
  a.send(to_b, {});
  a.complete();
  b.complete();
  const std::function work = [&] {
    for (long moved = 0; moved < messages; moved += 2 * window) {
      send_window(a, to_b, b, to_a, window);
      send_window(b, to_a, a, to_b, window);
    }
  };
  work();  // Pools and rings reach their size.
  counted(work);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
