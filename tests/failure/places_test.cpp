// Containers and networks. Unless a scene sets something, every setting has its default.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "failure/stage.hpp"
#include "wire/address.hpp"

namespace sennit::test {
namespace {

using Role = std::function<void(const Pipe&)>;

/// Plays two roles that have a pipe between them, and expects that Sennit printed this.
void duet(const Role& first, const Role& second, const std::string& expected) {
  Actor other(second);
  first(other);
  EXPECT_TRUE(other.succeeded());
  EXPECT_HAS(printed(), expected);
}

void plainly(const Pipe& pipe) { converse(defaults(), pipe); }

Role on(const Host& host) {
  return [&](const Pipe& pipe) {
    host.enter();
    plainly(pipe);
  };
}

/// As a container's system-call filter does, for every thread.
void forbid(long call, unsigned verdict = SECCOMP_RET_ERRNO | EPERM) {
  std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<unsigned>(call), 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, verdict),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program), 0);
}

void forbid_attach() {
  forbid(SYS_process_vm_readv);
  forbid(SYS_process_vm_writev);
}

void without_attach(const Pipe& pipe) {
  forbid_attach();
  plainly(pipe);
}

/// The role is process 1 of a new namespace, and dies if it attaches to any process.
void in_own_pid_namespace(const Pipe& pipe) {
  ASSERT_EQ(unshare(CLONE_NEWPID), 0);
  Actor inner([&](const Pipe&) {
    forbid(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    forbid(SYS_process_vm_writev, SECCOMP_RET_KILL_PROCESS);
    plainly(pipe);
  });
  EXPECT_TRUE(inner.succeeded());
}

void in_own_user_namespace(const Pipe& pipe) {
  ASSERT_EQ(unshare(CLONE_NEWUSER), 0);
  plainly(pipe);
}

TEST(Containers, ShareMemoryWhateverTheyForbid) {
  const auto later = [](const Pipe& pipe) { converse(defaults(), pipe, forbid_attach); };
  const auto twice = [](const Pipe& pipe) { converse(defaults(), pipe, [] {}); };
  const auto no_barrier = [](const Pipe& pipe) {
    forbid(SYS_membarrier);
    plainly(pipe);
  };
  const auto no_memfd = [](const Pipe& pipe) {
    forbid(SYS_memfd_create);
    plainly(pipe);
  };
  together({
      {"a tiny, full /dev/shm",
       [] {
         shell("mount -t tmpfs -o size=4k,nr_inodes=2 tmpfs /dev/shm; head -c 4096 /dev/zero >/dev/shm/all");
         duet(plainly, plainly, "uses shm");
       }},
      {"no attach", [] { duet(without_attach, without_attach, "two copies because cross-memory attach"); }},
      {"no attach at one end", [] { duet(plainly, without_attach, "uses shm"); }},
      {"no attach later", [=] { duet(later, later, "attach is no longer allowed"); }},
      {"no attach later at one end", [=] { duet(twice, later, "attach is no longer allowed"); }},
      {"no membarrier", [=] { duet(no_barrier, plainly, "uses shm"); }},
      {"no memfd", [=] { duet(no_memfd, plainly, "warning: using a slower link on this host"); }},
  });
}

TEST(Containers, InOtherNamespacesShareMemoryAndAttachToNoStranger) {
  SKIP_IF_SANITIZED("a sanitizer's own thread prevents new namespaces");
  together({
      {"two PID namespaces",
       [] { duet(in_own_pid_namespace, in_own_pid_namespace, "the peer is in another PID namespace"); }},
      {"a PID namespace and its parent",
       [] {
         duet(plainly, in_own_pid_namespace, "uses shm");
         EXPECT_EQ(printed().find("use cross-memory attach"), std::string::npos);
       }},
      {"two user namespaces", [] { duet(in_own_user_namespace, in_own_user_namespace, "uses shm"); }},
      {"a user namespace and its parent", [] { duet(plainly, in_own_user_namespace, "uses shm"); }},
  });
}

TEST(Containers, WithNoNetworkMeetInADirectory) {
  together({{"shm", [] {
               const Host first;
               const Host second;
               shell("mkdir /dev/shm/common");
               set("RUNTIME_DIR", "/dev/shm/common");
               {
                 const Actor killed([](const Pipe& parent) { plainly(parent); });
                 killed.hear();
               }
               // Only a socket that has been dead for a while is cleared away.
               shell("touch -d '1 minute ago' /dev/shm/common/sennit-*");
               duet(on(first), on(second), "uses shm");
               EXPECT_EQ(entries_in("/dev/shm/common"), 0U);
             }}});
}

/// Interfaces that are up and lead nowhere. `address` has a {} for each one's number.
void add_dead_ends(const Host& host, const std::string& name, unsigned first, unsigned count,
                   const std::string& address) {
  std::string batch;
  for (unsigned i = first; i < first + count; ++i) {
    batch += fmt::format(
        "link add {0}{1} type veth peer name end{1}\nlink set end{1} up\nlink set {0}{1} up\n"
        "address add {2} dev {0}{1}\n",
        name, i, fmt::format(fmt::runtime(address), i));
  }
  host.run("ip -batch - <<BATCH\n" + batch + "BATCH");
}

/// Has the hosts talk once, as they do when a launcher starts a job or an address is passed on.
void introduce(const Host& host, const std::string& other) {
  host.run(fmt::format("bash -c ': </dev/tcp/{}/9' 2>/dev/null || true", other));
}

/// Only the first role dials, so only the second's candidates count.
void dial_across(const Host& first, const Host& second, const std::string& expected) {
  const auto role = [](const Host& host, bool dials) {
    return [&host, dials](const Pipe& pipe) {
      host.enter();
      Node node(defaults());
      const fi_addr_t peer = meet(node, pipe);
      if (dials) {
        node.send(peer, {}, {.id = 1});
      } else {
        node.receive(anyone, {}, {.id = 1});
      }
      const Completion first_contact = await(node, 1);
      ASSERT_EQ(first_contact.err, 0) << first_contact.text;
      exchange(node, peer);
      pipe.say();
      pipe.hear();
    };
  };
  duet(role(first, true), role(second, false), "uses tcp: reached at " + expected);
}

void behind_nat(bool keyed) {
  const Host client;
  const Host router;
  const Host server;
  client.cable("inside", "192.168.0.2/24", router, "192.168.0.1/24");
  server.cable("outside", "10.0.0.2/24", router, "10.0.0.1/24");
  client.run("ip route add default via 192.168.0.1");
  router.run(
      "echo 1 >/proc/sys/net/ipv4/ip_forward\n"
      "nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }; "
      "add rule ip nat out oifname outside masquerade'");
  Options options = defaults();
  if (keyed) options.addr_format = FI_SOCKADDR_IN;
  duet(
      [&](const Pipe& pipe) {
        server.enter();
        Node node(options);
        pipe.say(node.address());
        std::string address(64, 0);
        node.receive(anyone, address, {.id = 1});
        address.resize(await(node, 1).len);
        exchange(node, node.insert(address));
        pipe.hear();
      },
      [&](const Pipe& pipe) {
        client.enter();
        Node node(options);
        const fi_addr_t peer = node.insert(pipe.hear());
        const std::string address = node.address();
        node.send(peer, address, {.id = 1});
        exchange(node, peer);
        pipe.say();
      },
      "reached at 10.0.0.1:");
}

TEST(Networks, NeedNoSetting) {
  together({
      {"only loopback",
       [] {
         const auto role = [](const Pipe& pipe) { converse(use_link("tcp"), pipe); };
         duet(role, role, "reached at 127.0.0.1:");
       }},
      {"not even loopback",
       [] {
         shell("ip link set lo down");
         duet(plainly, plainly, "uses shm");
       }},
      two_hosts("equal host names, boot ids and files",
                [](const Host& a, const Host& b) {
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  duet(on(a), on(b), "uses tcp");
                }),
      two_hosts("only IPv6",
                [](const Host& a, const Host& b) {
                  a.cable("net", "fd00::1/64", b, "fd00::2/64");
                  for (const Host* host : {&a, &b}) host->run("ip address del 127.0.0.1/8 dev lo");
                  dial_across(a, b, "[fd00::2]:");
                }),
      two_hosts("only IPv6, among others, with a default route",
                [](const Host& a, const Host& b) {
                  add_dead_ends(b, "eth", 1, 3, "fd0{}::2/64 nodad");
                  a.cable("net", "fd00::1/64", b, "fd00::2/64");
                  b.run("ip -6 route add default dev net");
                  dial_across(a, b, "[fd00::2]:");
                }),
      two_hosts("20 interfaces, the last with the default route",
                [](const Host& a, const Host& b) {
                  add_dead_ends(b, "eth", 1, 19, "10.{}.0.2/24");
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  b.run("ip route add default dev net");
                  dial_across(a, b, "10.0.0.2:");
                }),
      two_hosts("20 interfaces, and the default route is a dead end",
                [](const Host& a, const Host& b) {
                  add_dead_ends(b, "eth", 1, 19, "10.{}.0.2/24");
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  b.run("ip route add default dev eth1");
                  a.run("ip route add default dev net");
                  introduce(a, "10.0.0.2");
                  dial_across(a, b, "10.");
                }),
      two_hosts("20 addresses on one interface",
                [](const Host& a, const Host& b) {
                  add_dead_ends(b, "eth", 1, 1, "10.{}.0.2/24");
                  b.run(
                      "for i in $(seq 3 21); do echo address add 10.1.0.$i/24 dev eth1; done | ip -batch -");
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  dial_across(a, b, "10.0.0.2:");
                }),
      two_hosts("the same bridges before and after the real interface",
                [](const Host& a, const Host& b) {
                  // Nothing gives these away as bridges, and the dialer itself answers on each.
                  set("PORT_RANGE", "20000");
                  for (const Host* host : {&a, &b}) add_dead_ends(*host, "eth", 17, 2, "172.{}.0.1/16");
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  for (const Host* host : {&a, &b}) add_dead_ends(*host, "eth", 19, 2, "172.{}.0.1/16");
                  dial_across(a, b, "10.0.0.2:20000");
                }),
      two_hosts("the best candidate swallows packets",
                [](const Host& a, const Host& b) {
                  a.cable("hole", "10.1.0.1/24", b, "10.1.0.2/24");
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  b.run("ip route add default dev hole");
                  b.cut("hole");
                  dial_across(a, b, "10.0.0.2:");
                }),
      {"a client behind NAT", [] { behind_nat(false); }},
      {"a client behind NAT, with socket addresses", [] { behind_nat(true); }},
  });
}

void name_each_address_tried(const Host& a, const Host& b) {
  a.cable("hole", "10.1.0.1/24", b, "10.1.0.2/24");
  a.cable("twin", "10.2.0.1/24", b, "10.2.0.2/24");
  b.cut("hole");
  set("PORT_RANGE", "20000");
  set("CONNECT_TIMEOUT", "2s");
  const Actor other([&](const Pipe& parent) {
    b.enter();
    set("ADVERTISE", "10.1.0.2, 10.2.0.1, 10.3.0.2");
    plainly(parent);
  });
  a.enter();
  Node node(defaults());
  node.send(node.insert(other.hear()), {}, {.id = 1});
  const Completion completion = await(node, 1);
  EXPECT_EQ(completion.err, FI_EHOSTUNREACH);
  for (const char* part : {"cannot reach peer 0", "10.1.0.2:20000 (timed out after 2 s)",
                           "10.2.0.1:20000 (another endpoint answered)",
                           "10.3.0.2:20000 (network is unreachable)", "FI_SENNIT_INTERFACES"}) {
    EXPECT_HAS(completion.text, part);
  }
}

wire::Address address_of(const Node& node) {
  const std::string bytes = node.address();
  return wire::Address::decode(std::as_bytes(std::span(bytes)));
}

void choose_interfaces(const Host& a, const Host& /*b*/) {
  add_dead_ends(a, "eth", 1, 3, "10.{}.0.2/24");
  a.enter();
  const auto advertised = [](const char* patterns) {
    set("INTERFACES", patterns);
    std::string text;
    for (const Ip& ip : address_of(Node(defaults())).ips) text += ip.text() + " ";
    return text;
  };
  EXPECT_EQ(advertised("eth3, eth1"), "10.3.0.2 10.1.0.2 ");
  EXPECT_EQ(advertised("10.2.0.0/16 eth*"), "10.2.0.2 10.1.0.2 10.3.0.2 ");
  EXPECT_EQ(advertised("^eth2"), "10.1.0.2 10.3.0.2 ");
  EXPECT_EQ(advertised("^eth1,10.2.0.0/16"), "10.3.0.2 ");
  EXPECT_THROW(advertised("et3"), std::runtime_error);
  EXPECT_HAS(printed(), "FI_SENNIT_INTERFACES=et3 selects no interface that is up. Did you mean eth3?");
  EXPECT_THROW(advertised("eth1,10.2.0.0/40"), std::runtime_error);
  EXPECT_HAS(printed(), "'10.2.0.0/40'");
}

void use_up_the_ports() {
  set("PORT_RANGE", "20000-20001");
  const Node first(defaults());
  const Node second(defaults());
  EXPECT_EQ(address_of(first).port, 20000);
  EXPECT_EQ(address_of(second).port, 20001);
  EXPECT_THROW(Node{defaults()}, std::runtime_error);
  EXPECT_HAS(printed(), "widen FI_SENNIT_PORT_RANGE");
}

TEST(Networks, FollowTheSettingsAndExplainAFailure) {
  together({
      two_hosts("an unreachable peer", name_each_address_tried),
      two_hosts("interfaces", choose_interfaces),
      {"ports", use_up_the_ports},
      two_hosts("an address that the host does not have",
                [](const Host& a, const Host& b) {
                  a.cable("net", "10.0.0.1/24", b, "10.0.0.2/24");
                  a.run("ip route add 10.9.9.9 via 10.0.0.2");
                  b.run(
                      "nft 'add table ip nat; add chain ip nat in { type nat hook prerouting priority 0; }; "
                      "add rule ip nat in ip daddr 10.9.9.9 dnat to 10.0.0.2'");
                  set("ADVERTISE", "10.9.9.9");
                  dial_across(a, b, "10.9.9.9:");
                }),
  });
}

}  // namespace
}  // namespace sennit::test
