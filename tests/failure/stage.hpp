// Scenes: real processes on private hosts, which a test may kill, stop, confine and cut apart.
#pragma once

#include <fmt/core.h>
#include <sys/resource.h>

#include <chrono>

#include "frontends/libfabric/fixture.hpp"
#include "os/descriptor.hpp"

#define SKIP_IF_SANITIZED(reason) \
  if (sennit::test::sanitized) GTEST_SKIP() << (reason)

#define EXPECT_HAS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, std::string(part), std::string(text))

namespace sennit::test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Step = std::function<void()>;

/// Over the eager limit of every link.
constexpr std::size_t large = (2 << 20) + 5;
constexpr std::uint64_t never_sent = 0xdead;
/// What a loaded machine may add to a time that Sennit promises.
constexpr auto slack = 3s;

struct Scene {
  std::string name;
  Step body;
};

/// Plays the scenes at the same time. Each has its own process, a network with only loopback, and an empty
/// /dev/shm that is also its home. What its processes print is shown only if it fails.
void together(const std::vector<Scene>& scenes);

/// All that this scene's processes have printed. Endpoints print each path that they choose.
std::string printed();

/// Options for an endpoint with no setting changed.
Options defaults();

/// One scene for each link: shm with and without cross-memory attach, tcp with and without encryption, and
/// ofi over libfabric's tcp.
std::vector<Scene> on_each_link(const std::function<void(const Options&)>& body);
/// Sets what the link needs in the environment.
Options use_link(const std::string& link);

void set(const std::string& setting, const std::string& value);
/// Throws if it fails.
void shell(const std::string& script);

/// A Process in which a failed expectation counts.
class Actor : public Process {
 public:
  explicit Actor(const std::function<void(const Pipe& parent)>& body);

  /// Returns once every thread has stopped.
  void stop() const;
  void resume() const;
  void kill() const;
};

/// A network namespace with only loopback.
class Host {
 public:
  Host();
  void run(const std::string& script) const;
  /// Moves this process there. It must have one thread.
  void enter() const;
  /// Lays a cable to another host. It has the same name at both ends.
  void cable(const std::string& name, const std::string& address, const Host& other,
             const std::string& other_address) const;
  /// Drops, with no answer, every packet that arrives by that cable.
  void cut(const std::string& name) const;
  void mend() const;

 private:
  Actor holder_;
};

Scene two_hosts(const char* name, const std::function<void(const Host&, const Host&)>& body);

/// Lowers a soft limit of this process.
void limit(int resource, rlim_t most);
/// Opens files until it has that many or can open no more.
std::vector<os::Descriptor> take_descriptors(std::size_t most);

/// Both ends call it: each sends the other messages of every kind and checks what it gets.
void exchange(Node& node, fi_addr_t peer);
/// Opens an endpoint, meets the other end of the pipe, and exchanges. `midway` adds a second exchange after
/// it.
void converse(const Options& options, const Pipe& pipe, const Step& midway = {});

/// Exposes `large` bytes under `key`, exchanges, says so, and serves from the endpoint's thread until it is
/// killed.
void stay(const Options& options, const Pipe& parent);
void expect_lost(const Completion& completion, const char* reason = "lost peer 0");

/// Like Node::until, but it sleeps between polls so that scenes that wait leave the cores free.
void await(Node& node, const std::function<bool()>& done, const char* what);
Completion await(Node& node, std::uintptr_t id);
/// Polls for that long.
void idle(Node& node, Clock::duration time);

std::size_t entries_in(const std::string& directory);
std::size_t heap_in_use();

}  // namespace sennit::test
