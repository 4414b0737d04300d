#include "failure/stage.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <list>
#include <thread>

namespace sennit::test {
namespace {

constexpr unsigned longest_scene_s = 150;

void require(bool succeeded, const char* call) { check(succeeded ? 0 : -errno, call); }

std::string contents(int descriptor) {
  std::ifstream file(fmt::format("/proc/self/fd/{}", descriptor));
  return {std::istreambuf_iterator<char>(file), {}};
}

/// /sys shows the network of whoever mounted it.
void mount_own_sysfs() {
  require(unshare(CLONE_NEWNS) == 0 && mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) == 0 &&
              mount("sysfs", "/sys", "sysfs", 0, nullptr) == 0,
          "mounting /sys");
}

void make_network() {
  require(unshare(CLONE_NEWNET) == 0, "making a network namespace");
  shell("ip link set lo up");
}

}  // namespace

void together(const std::vector<Scene>& scenes) {
  setenv("FI_LOG_LEVEL", "warn", 1);
  setenv("FI_PROVIDER", "sennit,tcp", 1);
  find_info(make_hints({}).get());  // libfabric is slow to start, so do that once for all.

  std::vector<int> logs;
  std::list<Actor> actors;
  for (const Scene& scene : scenes) {
    logs.push_back(memfd_create("log", MFD_CLOEXEC));
    fcntl(logs.back(), F_SETFL, O_APPEND);
    actors.emplace_back([&](const Pipe&) {
      dup2(logs.back(), STDOUT_FILENO);
      dup2(logs.back(), STDERR_FILENO);
      alarm(longest_scene_s);
      make_network();
      mount_own_sysfs();
      require(mount("tmpfs", "/dev/shm", "tmpfs", 0, nullptr) == 0, "mounting /dev/shm");
      setenv("HOME", "/dev/shm", 1);
      unsetenv("XDG_CONFIG_HOME");
      set("VERBOSE", "on");
      scene.body();
    });
  }
  std::string failures;
  auto actor = actors.begin();
  for (std::size_t i = 0; i < scenes.size(); ++i, ++actor) {
    if (!actor->succeeded())
      failures += fmt::format("\n== {} failed:\n{}", scenes[i].name, contents(logs[i]));
    close(logs[i]);
  }
  if (!failures.empty()) ADD_FAILURE() << failures;
}

std::string printed() { return contents(STDERR_FILENO); }

Options defaults() { return {.links = ""}; }

Options use_link(const std::string& link) {
  if (link == "ofi") set("RAIL", "tcp");
  if (link == "shm-copying") set("ATTACH", "off");
  if (link == "tcp-encrypted") set("ENCRYPT", "on");
  return {.links = link.substr(0, 3)};
}

std::vector<Scene> on_each_link(const std::function<void(const Options&)>& body) {
  std::vector<Scene> scenes;
  for (const char* link : {"shm", "shm-copying", "tcp", "tcp-encrypted", "ofi"})
    scenes.push_back({link, [=] { body(use_link(link)); }});
  return scenes;
}

void set(const std::string& setting, const std::string& value) {
  setenv(("FI_SENNIT_" + setting).c_str(), value.c_str(), 1);
}

void shell(const std::string& script) {
  if (std::system(("set -e; " + script).c_str()) != 0) throw std::runtime_error("this failed: " + script);
}

Actor::Actor(const std::function<void(const Pipe&)>& body)
    : Process([&](const Pipe& parent) {
        const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
        const int before = result.total_part_count();
        body(parent);
        std::fflush(nullptr);
        if (result.total_part_count() > before) _exit(1);
      }) {}

void Actor::stop() const {
  require(::kill(id(), SIGSTOP) == 0 && waitpid(id(), nullptr, WUNTRACED) == id(), "stopping a process");
}

void Actor::resume() const { ::kill(id(), SIGCONT); }
void Actor::kill() const { ::kill(id(), SIGKILL); }

Host::Host()
    : holder_([](const Pipe& parent) {
        make_network();
        parent.say();
        pause();
      }) {
  holder_.hear();
}

void Host::run(const std::string& script) const {
  shell(fmt::format("nsenter --target {} --net sh -e <<'END'\n{}\nEND", holder_.id(), script));
}

void Host::enter() const {
  const std::string path = fmt::format("/proc/{}/ns/net", holder_.id());
  const auto space = os::Descriptor::open("open a host", [&] { return open(path.c_str(), O_RDONLY); });
  require(setns(space.get(), CLONE_NEWNET) == 0, "entering a host");
  mount_own_sysfs();
}

void Host::cable(const std::string& name, const std::string& address, const Host& other,
                 const std::string& other_address) const {
  const auto raise = [&](const std::string& own) {
    return fmt::format("ip address add {1} dev {0} {2}; ip link set {0} up", name, own,
                       own.find(':') == std::string::npos ? "" : "nodad");
  };
  run(fmt::format("ip link add {0} type veth peer name {0} netns {1}; {2}", name, other.holder_.id(),
                  raise(address)));
  const std::string wait =
      fmt::format("until ip link show {} | grep -q 'state UP'; do sleep 0.02; done", name);
  other.run(raise(other_address) + "; " + wait);
  run(wait);
}

void Host::cut(const std::string& name) const {
  run(
      fmt::format("nft 'add table inet cut; add chain inet cut in {{ type filter hook input priority 0; }}; "
                  "add rule inet cut in iifname {} drop'",
                  name));
}

Scene two_hosts(const char* name, const std::function<void(const Host&, const Host&)>& body) {
  return {name, [=] { body(Host(), Host()); }};
}

void limit(int resource, rlim_t most) {
  rlimit limits{};
  getrlimit(resource, &limits);
  limits.rlim_cur = std::min(most, limits.rlim_max);
  ASSERT_EQ(setrlimit(resource, &limits), 0);
}

std::vector<os::Descriptor> take_descriptors(std::size_t most) {
  std::vector<os::Descriptor> taken;
  while (taken.size() < most) {
    os::Descriptor file = os::Descriptor::try_open([] { return open("/", O_PATH | O_CLOEXEC); });
    if (!file) break;
    taken.push_back(std::move(file));
  }
  return taken;
}

void Host::mend() const { run("nft delete table inet cut"); }

void exchange(Node& node, fi_addr_t peer) {
  constexpr std::uintptr_t sent = 1000;
  constexpr std::uintptr_t received = 1001;
  for (const std::size_t size : {std::size_t{24}, std::size_t{40'000}, large}) {
    const std::string bytes = pattern(size, size);
    std::string room(size, '.');
    node.receive(peer, room, {.id = received, .tag = sent});
    node.send(peer, bytes, {.id = sent, .tag = sent});
    for (const std::uintptr_t id : {sent, received}) {
      const Completion completion = await(node, id);
      check(-completion.err, completion.text.c_str());
    }
    EXPECT_TRUE(room == bytes) << size << " bytes arrived changed";
  }
}

void converse(const Options& options, const Pipe& pipe, const Step& midway) {
  Node node(options);
  const fi_addr_t peer = meet(node, pipe);
  exchange(node, peer);
  if (midway) {
    midway();
    // Either end may happen to copy all of one message, and both are to meet the change.
    for (int round = 0; round < 8; ++round) exchange(node, peer);
  }
  pipe.say();
  pipe.hear();
}

void expect_lost(const Completion& completion, const char* reason) {
  EXPECT_EQ(completion.err, FI_ECONNRESET) << "operation " << completion.id();
  EXPECT_HAS(completion.text, reason);
}

void stay(const Options& options, const Pipe& parent) {
  Node node(options);
  const Region region(node, large, key);
  exchange(node, meet(node, parent));
  parent.say();
  pause();
}

void await(Node& node, const std::function<bool()>& done, const char* what) {
  const auto start = Clock::now();
  for (node.poll(); !done(); node.poll()) {
    const auto waited = Clock::now() - start;
    if (waited > std::chrono::milliseconds(patience_ms)) check(-FI_ETIMEDOUT, what);
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 10ms));
  }
}

Completion await(Node& node, std::uintptr_t id) {
  await(
      node, [&] { return std::ranges::count(node.completions, id, &Completion::id) > 0; },
      fmt::format("waiting for operation {}", id).c_str());
  return node.take(id);
}

void idle(Node& node, Clock::duration time) {
  await(
      node, [end = Clock::now() + time] { return Clock::now() > end; }, "idling");
}

std::size_t entries_in(const std::string& directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

std::size_t heap_in_use() {
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

}  // namespace sennit::test
