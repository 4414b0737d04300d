// Processes as services and pods run them: closed descriptors, sandboxes, odd limits and mounted keys.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <filesystem>
#include <thread>

#include "failure/stage.hpp"
#include "sennit/sennit.hpp"

namespace sennit::test {
namespace {

constexpr auto a_while = std::chrono::milliseconds(patience_ms);

void pass_a_message(const Endpoint& from, const Endpoint& to) {
  from.connect(to.address(), a_while).value().send(std::string_view("hello")).wait(a_while).value();
  EXPECT_EQ(to.recv_message().wait(a_while).value().text(), "hello");
}

void open_and_talk() { pass_a_message(Endpoint::open().value(), Endpoint::open().value()); }

/// Closes all descriptors from 3, and opens files that take their numbers.
std::vector<int> become_a_daemon() {
  closefrom(3);
  std::vector<int> logs(40);
  for (int& log : logs) log = open("/dev/shm/log", O_RDWR | O_CREAT | O_APPEND, 0600);
  return logs;
}

void expect_untouched(const std::vector<int>& logs) {
  for (const int log : logs) EXPECT_EQ(fcntl(log, F_GETFL) & (O_PATH | O_APPEND), O_APPEND) << log;
  EXPECT_EQ(std::filesystem::file_size("/dev/shm/log"), 0U);
}

void fork_a_daemon() {
  Endpoint inherited = Endpoint::open().value();
  EXPECT_TRUE(Actor([&](const Pipe&) {
                const std::vector<int> logs = become_a_daemon();
                EXPECT_TRUE(Actor([&](const Pipe&) { expect_untouched(logs); }).succeeded());
                inherited = {};
                open_and_talk();
                expect_untouched(logs);
              }).succeeded());
}

void close_under_an_endpoint() {
  Endpoint endpoint = Endpoint::open().value();
  const Peer self = endpoint.connect(endpoint.address()).value();
  Request receive = self.recv_message();
  const std::vector<int> logs = become_a_daemon();
  EXPECT_TRUE(Actor([&](const Pipe&) { expect_untouched(logs); }).succeeded());
  EXPECT_HAS(receive.wait(a_while).error().what(), "has closed this endpoint's file descriptors");
  EXPECT_HAS(endpoint.connect("127.0.0.1:7000").error().what(),
             "has closed this endpoint's file descriptors");
  endpoint.close();
  open_and_talk();
  expect_untouched(logs);
}

void close_the_standard_streams() {
  const int log = dup(STDERR_FILENO);
  for (const int number : {0, 1, 2}) close(number);
  const Endpoint first = Endpoint::open().value();
  const Endpoint second = Endpoint::open().value();
  pass_a_message(first, second);
  for (const int number : {0, 1, 2}) dup2(log, number);
  pass_a_message(second, first);
  pass_a_message(Endpoint::open().value(), first);
}

/// As systemd's RestrictAddressFamilies does.
void forbid_netlink() {
  std::array<sock_filter, 6> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
                                     BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

Scene without_netlink(const char* own, const char* other) {
  return two_hosts(own, [=](const Host& a, const Host& b) {
    a.cable("net", own, b, other);
    const auto role = [](const Host& host, const Pipe& pipe) {
      host.enter();
      forbid_netlink();
      converse(defaults(), pipe);
    };
    Actor peer([&](const Pipe& parent) { role(b, parent); });
    role(a, peer);
    EXPECT_TRUE(peer.succeeded());
  });
}

/// Shared memory counts as a file, and the kernel kills a process that makes one too large.
void limit_the_file_size() {
  limit(RLIMIT_FSIZE, 64 << 10);
  open_and_talk();
  EXPECT_HAS(printed(), "ulimit -f");
}

TEST(Daemons, WorkOrAreToldWhyNot) {
  SKIP_IF_SANITIZED("the sanitizers need descriptors and threads of their own");
  together({{"a daemon's child", fork_a_daemon},
            {"closing under an endpoint", close_under_an_endpoint},
            {"no standard streams", close_the_standard_streams},
            without_netlink("10.0.0.1/24", "10.0.0.2/24"),
            without_netlink("fd00::1/64", "fd00::2/64"),
            {"ulimit -f", limit_the_file_size}});
}

void accept_a_key_from_a_volume() {
  const std::string path = "/dev/shm/key";
  set("KEY_FILE", path);
  const Endpoint dialer = Endpoint::open().value();
  {
    const Endpoint listener =
        Endpoint::open({.listen = "7000", .settings = {{"key_file", "/dev/shm/other"}}}).value();
    EXPECT_HAS(dialer.connect("127.0.0.1:7000").error().what(), "there is no key file /dev/shm/key");
    EXPECT_FALSE(std::filesystem::exists(path));
  }
  Endpoint::open({.listen = "7000"}).value();
  // A user namespace with one user has nobody else to be, but root's own view is the same.
  const bool has_others = chown(path.c_str(), 0, 2000) == 0;
  const auto opens_with = [&](mode_t mode) {
    chmod(path.c_str(), mode);
    return Process([&](const Pipe&) {
             if (has_others) check(setgid(2000) | setuid(1000), "becoming the pod's user");
             Endpoint::open({.listen = "7000"}).value();
           })
        .succeeded();
  };
  EXPECT_TRUE(opens_with(0440));
  EXPECT_TRUE(opens_with(0640));
  EXPECT_FALSE(opens_with(0660));
  EXPECT_FALSE(opens_with(0644));
}

/// The program takes each descriptor that comes free, as a busy logger would.
void refuse_clients_when_full() {
  const Actor server([](const Pipe& parent) {
    const Endpoint endpoint = Endpoint::open().value();
    limit(RLIMIT_NOFILE, 40);
    parent.say(endpoint.address());
    for (const auto start = Clock::now(); Clock::now() - start < 60s; std::this_thread::sleep_for(1ms))
      take_descriptors(1);
  });
  const std::string address = server.hear();
  limit(RLIMIT_NOFILE, 4096);
  std::vector<Endpoint> clients(60);
  for (Endpoint& client : clients) client = Endpoint::open().value();
  std::atomic<unsigned> refused{0};
  {
    std::vector<std::jthread> threads;
    for (const Endpoint& client : clients) {
      threads.emplace_back([&] {
        const Result<Peer> result = client.connect(address, a_while);
        if (result) return;
        ++refused;
        EXPECT_NE(result.code(), Errc::timed_out);
        EXPECT_HAS(result.error().what(), "RLIMIT_NOFILE");
      });
    }
  }
  EXPECT_GT(refused, 0U);
}

void forget_dead_clients(const char* link) {
  set("LINKS", link);
  set("VERBOSE", "off");
  const Actor clients([](const Pipe& parent) {
    const std::string address = parent.hear();
    for (;;) {
      parent.hear();
      Process([&](const Pipe&) {
        const Endpoint endpoint = Endpoint::open().value();
        const Peer server = endpoint.connect(address).value();
        server.send(std::string_view("hello")).wait().value();
        server.recv_message().wait().value();
        _exit(0);
      }).succeeded();
    }
  });
  const Endpoint server = Endpoint::open().value();
  clients.say(server.address());
  const auto serve = [&](unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
      clients.say();
      const Peer client = server.recv_message().wait(a_while).value().source;
      (void)client.send(std::string_view("bye")).wait(a_while);
      EXPECT_EQ(client.recv_message().wait(a_while).code(), Errc::peer_lost);
    }
    EXPECT_EQ(server.recv_message().wait(1s).code(), Errc::timed_out);
  };
  serve(20);
  const std::size_t heap = heap_in_use();
  const std::size_t descriptors = entries_in("/proc/self/fd");
  serve(200);
  EXPECT_LT(heap_in_use(), heap + 30'000);
  EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
}

TEST(Servers, TakeMountedKeysRefuseWhenFullAndForgetTheDead) {
  SKIP_IF_SANITIZED("the sanitizers need descriptors and memory of their own");
  together({{"a key on a volume", accept_a_key_from_a_volume},
            {"no descriptor left", refuse_clients_when_full},
            {"dead clients on shm", [] { forget_dead_clients("shm"); }},
            {"dead clients on tcp", [] { forget_dead_clients("tcp"); }}});
}

}  // namespace
}  // namespace sennit::test
