// What the provider advertises, and how endpoints find each other.
#include <arpa/inet.h>
#include <rdma/fi_collective.h>
#include <sys/stat.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "frontends/libfabric/fixture.hpp"

namespace sennit::test {
namespace {

Owned<fi_info> bare_hints() {
  Owned<fi_info> hints(fi_allocinfo());
  hints->fabric_attr->prov_name = strdup("sennit");
  return hints;
}

TEST(Info, ThereIsOneEntryAndItAsksForNothing) {
  const Owned<fi_info> info = find_info(bare_hints().get());
  ASSERT_TRUE(info);
  EXPECT_EQ(info->next, nullptr);
  EXPECT_STREQ(info->fabric_attr->prov_name, "sennit");
  EXPECT_EQ(info->ep_attr->type, FI_EP_RDM);
  EXPECT_NE(info->src_addr, nullptr);
  EXPECT_EQ(info->mode | info->tx_attr->mode | info->rx_attr->mode, 0U);
  EXPECT_EQ(info->domain_attr->mr_mode, 0);
  EXPECT_EQ(info->domain_attr->mr_key_size, 8U);
  EXPECT_EQ(info->domain_attr->max_ep_tx_ctx, 1U);
  EXPECT_NE(info->ep_attr->mem_tag_format >> 63, 0U);
  EXPECT_GT(info->ep_attr->max_msg_size, 4UL << 30);
}

// As MPICH chooses: everything on offer, then the same again as hints.
TEST(Info, TheWidestAnswerIsAcceptedAsHints) {
  const Owned<fi_info> ours = find_info(bare_hints().get());
  ASSERT_TRUE(ours);
  const Owned<fi_info> again = find_info(ours.get());
  ASSERT_TRUE(again);
  EXPECT_EQ(again->caps, ours->caps);
}

TEST(Info, HintsMayLackAttributes) {
  fi_fabric_attr fabric{.prov_name = const_cast<char*>("sennit")};
  const fi_info hints{.caps = FI_TAGGED, .fabric_attr = &fabric};
  const Owned<fi_info> info = find_info(&hints);
  ASSERT_TRUE(info);
  EXPECT_EQ(info->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV), FI_TAGGED);
}

TEST(Info, EchoesWhatWasAsked) {
  for (const fi_threading threading : {FI_THREAD_SAFE, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION}) {
    for (const bool other : {false, true}) {
      const Options options{.threading = threading,
                            .progress = other ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL,
                            .op_flags = FI_COMPLETION | (other ? FI_DELIVERY_COMPLETE : 0),
                            .av_type = other ? FI_AV_MAP : FI_AV_TABLE};
      const Owned<fi_info> hints = make_hints(options);
      hints->mode = FI_CONTEXT | FI_CONTEXT2;
      hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
      const Owned<fi_info> info = find_info(hints.get());
      ASSERT_TRUE(info);
      EXPECT_EQ(info->caps & options.caps, options.caps);
      EXPECT_EQ(info->mode, 0U);
      EXPECT_EQ(info->domain_attr->threading, threading);
      EXPECT_EQ(info->domain_attr->data_progress, options.progress);
      EXPECT_EQ(info->domain_attr->av_type, options.av_type);
      EXPECT_EQ(info->tx_attr->op_flags, options.op_flags);
      EXPECT_EQ(info->rx_attr->op_flags, FI_COMPLETION);
    }
  }
}

// Open MPI 5 opens a domain for messages, and then asks for its one-sided endpoint in the same one.
TEST(Info, AnOpenDomainIsDescribedAsItIs) {
  const auto ask = [](const Node& node, const Options& options) {
    const Owned<fi_info> hints = make_hints(options);
    hints->domain_attr->domain = node.domain.get();
    return find_info(hints.get());
  };
  const Node by_offset;
  const Owned<fi_info> info = ask(by_offset, {.mr_mode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY});
  ASSERT_TRUE(info);
  EXPECT_EQ(info->domain_attr->domain, by_offset.domain.get());
  EXPECT_EQ(info->domain_attr->mr_mode, 0);
  EXPECT_FALSE(ask(by_offset, {.threading = FI_THREAD_SAFE}));
  EXPECT_FALSE(ask(by_offset, {.progress = FI_PROGRESS_AUTO}));
  EXPECT_FALSE(ask(by_offset, {.addr_format = FI_SOCKADDR_IN}));
  EXPECT_FALSE(ask(Node({.mr_mode = FI_MR_VIRT_ADDR}), {}));
}

TEST(Info, RefusesWhatItCannotGive) {
  using Change = void (*)(fi_info&);
  const std::initializer_list<Change> changes{
      [](fi_info& info) { info.ep_attr->type = FI_EP_MSG; },
      [](fi_info& info) { info.ep_attr->type = FI_EP_DGRAM; },
      [](fi_info& info) { info.caps |= FI_COLLECTIVE; },
      [](fi_info& info) { info.caps |= FI_TRIGGER; },
      [](fi_info& info) { info.caps |= FI_MULTICAST; },
      [](fi_info& info) { info.caps |= FI_NAMED_RX_CTX; },
      [](fi_info& info) { ++info.tx_attr->inject_size; },
      [](fi_info& info) { ++info.tx_attr->iov_limit; },
      [](fi_info& info) { ++info.tx_attr->rma_iov_limit; },
      [](fi_info& info) { ++info.rx_attr->iov_limit; },
      [](fi_info& info) { ++info.domain_attr->cq_data_size; },
      [](fi_info& info) { info.ep_attr->tx_ctx_cnt = 2; },
      [](fi_info& info) { info.ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT; },
      [](fi_info& info) { info.addr_format = FI_SOCKADDR_IB; },
      [](fi_info& info) { info.domain_attr->name[0] = '?'; },
      [](fi_info& info) { info.fabric_attr->name[0] = '?'; }};
  for (const std::uint64_t caps : {FI_MSG, FI_TAGGED, FI_RMA, FI_MSG | FI_RMA, 0ULL}) {
    const Owned<fi_info> granted = find_info(make_hints({.caps = caps}).get());
    ASSERT_TRUE(granted && find_info(granted.get()));
    for (const Change& change : changes) {
      const Owned<fi_info> hints(fi_dupinfo(granted.get()));
      change(*hints);
      EXPECT_FALSE(find_info(hints.get())) << "change " << &change - changes.begin();
    }
    if (++granted->ep_attr->max_msg_size != 0) {
      EXPECT_FALSE(find_info(granted.get()));
    }
  }
}

/// Whether every function of a table is set, so that calling what is not offered gives an error.
template <typename Table>
bool is_full(const Table* table, std::size_t size = sizeof(Table)) {
  std::array<std::uintptr_t, sizeof(Table) / sizeof(void*)> slots{};
  if (table != nullptr) std::memcpy(slots.data(), table, sizeof(Table));
  return slots[0] >= sizeof(Table) && std::count(slots.begin(), slots.begin() + size / sizeof(void*), 0) == 0;
}

TEST(Objects, WhatIsNotOfferedGivesAnError) {
  const Node node({.counted = FI_SEND});
  const fid_ep& endpoint = *node.endpoint;
  EXPECT_TRUE(is_full(node.fabric->ops) && is_full(node.domain->ops) && is_full(node.domain->mr));
  // libfabric itself answers for the later slots of this table.
  EXPECT_TRUE(is_full(node.av->ops, offsetof(fi_ops_av, av_set) + sizeof(void*)));
  EXPECT_TRUE(is_full(node.queue->ops) && is_full(node.counter->ops));
  EXPECT_TRUE(is_full(endpoint.ops) && is_full(endpoint.cm) && is_full(endpoint.msg) &&
              is_full(endpoint.tagged));
  EXPECT_TRUE(is_full(endpoint.rma) && is_full(endpoint.atomic) && is_full(endpoint.collective));
  EXPECT_EQ(fi_open_ops(&node.domain->fid, "other", 0, nullptr, nullptr), -FI_ENOSYS);

  int value = 0;
  std::size_t size = sizeof value;
  EXPECT_EQ(fi_getopt(&node.endpoint->fid, FI_OPT_ENDPOINT, 9999, &value, &size), -FI_ENOPROTOOPT);
  EXPECT_EQ(fi_setopt(&node.endpoint->fid, FI_OPT_ENDPOINT, 9999, &value, size), -FI_ENOPROTOOPT);
  fi_av_attr named{.type = FI_AV_TABLE, .name = "shared", .flags = FI_READ};
  fid_av* av = nullptr;
  EXPECT_LT(fi_av_open(node.domain.get(), &named, &av, nullptr), 0);
  fid_stx* transmitter = nullptr;
  fid_ep* other = nullptr;
  EXPECT_LT(fi_stx_context(node.domain.get(), node.info->tx_attr, &transmitter, nullptr), 0);
  EXPECT_LT(fi_srx_context(node.domain.get(), node.info->rx_attr, &other, nullptr), 0);
  EXPECT_LT(fi_scalable_ep(node.domain.get(), node.info.get(), &other, nullptr), 0);
}

TEST(Objects, SharedMemoryIsForbiddenOnlyWhereItIsNotUsed) {
  constexpr int permitted = FI_OPT_FI_HMEM_P2P + 3;  // FI_OPT_SHARED_MEMORY_PERMITTED, which 1.17 lacks.
  for (const bool shares : {true, false}) {
    const Node node({.links = shares ? "shm,tcp" : "tcp"});
    const auto set = [&](bool value) {
      return fi_setopt(&node.endpoint->fid, FI_OPT_ENDPOINT, permitted, &value, sizeof value);
    };
    EXPECT_EQ(set(true), 0);
    EXPECT_EQ(set(false), shares ? -FI_EOPNOTSUPP : 0);
    bool answer = !shares;
    std::size_t size = sizeof answer;
    EXPECT_EQ(fi_getopt(&node.endpoint->fid, FI_OPT_ENDPOINT, permitted, &answer, &size), 0);
    EXPECT_EQ(answer, shares);
  }
}

TEST(Objects, OneThatIsInUseRefusesToClose) {
  const Node node({.counted = FI_SEND});
  for (fid* object :
       {&node.fabric->fid, &node.domain->fid, &node.av->fid, &node.queue->fid, &node.counter->fid}) {
    ASSERT_EQ(fi_close(object), -FI_EBUSY);
  }
}

TEST(Addresses, HaveOneShortLengthAndIndexInOrder) {
  const std::array nodes{Node({.links = "shm"}), Node({.links = "tcp"}), Node()};
  std::size_t size = 0;
  EXPECT_EQ(fi_getname(&nodes[0].endpoint->fid, nullptr, &size), -FI_ETOOSMALL);
  EXPECT_LE(size, 56U);
  std::string all;
  for (const Node& node : nodes) all += node.address();
  ASSERT_EQ(all.size(), 3 * size);

  fid_av* av = nodes[2].av.get();
  std::array<fi_addr_t, 3> peers{};
  ASSERT_EQ(fi_av_insert(av, all.data(), 3, peers.data(), 0, nullptr), 3);
  EXPECT_EQ(peers, (std::array<fi_addr_t, 3>{0, 1, 2}));
  std::string found(size, 0);
  EXPECT_EQ(fi_av_lookup(av, 1, found.data(), &size), 0);
  EXPECT_EQ(found, nodes[1].address());
  std::array<char, 256> text{};
  size = text.size();
  EXPECT_STRNE(fi_av_straddr(av, found.data(), text.data(), &size), "");

  const std::string rubbish(found.size(), '\xff');
  EXPECT_LE(fi_av_insert(av, rubbish.data(), 1, peers.data(), 0, nullptr), 0);
  EXPECT_EQ(peers[0], FI_ADDR_NOTAVAIL);
}

class Addressing : public Pair {
 protected:
  Addressing() { setenv("FI_SENNIT_KEY_FILE", key_file.c_str(), 1); }
  ~Addressing() override {
    unsetenv("FI_SENNIT_KEY_FILE");
    std::filesystem::remove(key_file);
  }

  static Completion greet(Node& from, fi_addr_t to, Node& receiver, fi_addr_t source = anyone) {
    std::string room(5, '.');
    receiver.receive(source, room, {.id = 1});
    from.send(to, "hello", {.id = 2});
    EXPECT_EQ(from.take(2).err, 0);
    Completion received = receiver.take(1);
    EXPECT_EQ(room, "hello");
    return received;
  }

  const std::string key_file = testing::TempDir() + "sennit-key-" + std::to_string(getpid());
};
ON_EACH_LINK(Addressing);

TEST_P(Addressing, AnEndpointReachesItselfAndAPeerInsertedTwice) {
  options.av_type = FI_AV_MAP;
  open();
  const fi_addr_t self = a->insert(*a);
  EXPECT_EQ(greet(*a, self, *a, self).source, self);
  const std::string sent = pattern(1 << 20);
  std::string room(sent.size(), '.');
  a->send(self, sent);
  a->receive(self, room);
  a->complete(2);
  EXPECT_TRUE(room == sent);
  greet(*a, a->insert(*b), *b, b->insert(*a));
  greet(*a, to_b, *b, to_a);
}

TEST_P(Addressing, AMessageFromAStrangerWaitsForItsInsertion) {
  a.emplace(options);
  b.emplace(options);
  to_b = a->insert(*b);
  EXPECT_EQ(greet(*a, to_b, *b).source, FI_ADDR_NOTAVAIL);
  a->send(to_b, {}, {.tag = 8});
  catch_up();
  to_a = b->insert(*a);
  b->receive(to_a, {}, {.tag = 8});
  EXPECT_EQ(b->next().source, to_a);
  greet(*b, to_a, *a, to_b);
}

TEST_P(Addressing, APeerCanBeRemovedAndInsertedAgain) {
  open();
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(greet(*b, to_a, *a, to_b).source, to_b);
    check(fi_av_remove(a->av.get(), &to_b, 1, 0), "fi_av_remove");
    EXPECT_EQ(fi_tsend(a->endpoint.get(), nullptr, 0, nullptr, to_b, 0, nullptr), -FI_EINVAL);
    Node newcomer(options);
    greet(*a, a->insert(newcomer), newcomer);
    to_b = a->insert(*b);
    greet(*a, to_b, *b, to_a);
  }
}

TEST_P(Addressing, AClientFindsAServerByNodeAndService) {
  for (const std::uint32_t format : {FI_FORMAT_UNSPEC, FI_SOCKADDR_IN}) {
    options.addr_format = format;
    options.node = "127.0.0.1";
    options.service = "27110";
    options.info_flags = FI_SOURCE;
    Node server(options);
    EXPECT_THROW(Node{options}, std::runtime_error) << "the port is taken";
    options.info_flags = 0;
    Node client(options);
    ASSERT_NE(client.info->dest_addr, nullptr);
    const fi_addr_t to_server =
        client.insert({static_cast<const char*>(client.info->dest_addr), client.info->dest_addrlen});
    greet(client, to_server, server);
    EXPECT_EQ(greet(server, server.insert(client), client, to_server).source, to_server);

    fi_addr_t by_name = FI_ADDR_NOTAVAIL;
    ASSERT_EQ(fi_av_insertsvc(client.av.get(), "127.0.0.1", "27110", &by_name, 0, nullptr), 1);
    greet(client, by_name, server);
  }
  struct stat status {};
  ASSERT_EQ(stat(key_file.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600U);
}

TEST_P(Addressing, ASocketAddressIsAllThatAPeerNeeds) {
  options.addr_format = FI_SOCKADDR_IN;
  open();
  sockaddr_in address{};
  ASSERT_EQ(b->address().size(), sizeof address);
  std::memcpy(&address, b->address().data(), sizeof address);
  EXPECT_EQ(address.sin_family, AF_INET);
  EXPECT_NE(address.sin_port, 0);
  EXPECT_EQ(greet(*a, to_b, *b, to_a).source, to_a);
  EXPECT_EQ(greet(*b, to_a, *a, to_b).source, to_b);
}

TEST_P(Addressing, AClientWithAnotherKeyFileIsRefused) {
  options.addr_format = FI_SOCKADDR_IN;
  Node server(options);
  std::filesystem::remove(key_file);
  Node client(options);
  server.receive(anyone, {});
  client.send(client.insert(server), {});
  const Completion refused = client.next();
  EXPECT_NE(refused.err, 0);
  EXPECT_NE(refused.text.find("key"), std::string::npos) << refused.text;
  EXPECT_TRUE(server.completions.empty());
}

}  // namespace
}  // namespace sennit::test
