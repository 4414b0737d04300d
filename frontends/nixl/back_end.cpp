// libsennit-nixl.so: NIXL's calls, on one endpoint for each agent.
#include <algorithm>

#include "nixl/notice.hpp"
#include "nixl/transfer.hpp"

namespace sennit::nixl {
namespace {

constexpr std::size_t longest_endpoint_name = 63;

using Endpoint = std::unique_ptr<sennit_endpoint, void (*)(sennit_endpoint*)>;

/// It is thread-safe whatever the lock mode, which NIXL may change later, and it serves peers by itself
/// whether or not a progress thread was asked for.
Endpoint open_endpoint(const Creation& creation) {
  std::string name = creation.agent.substr(0, longest_endpoint_name);
  std::ranges::replace_if(
      name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  std::vector<const char*> settings;
  for (const auto& [key, value] : *creation.options)
    settings.insert(settings.end(), {key.c_str(), value.c_str()});
  settings.push_back(nullptr);
  const sennit_options options{.struct_size = sizeof options,
                               .flags = SENNIT_THREAD_SAFE,
                               .name = name.c_str(),
                               .settings = settings.data()};
  sennit_endpoint* endpoint = nullptr;
  check(sennit_open(&options, &endpoint));
  return {endpoint, sennit_endpoint_free};
}

sennit_region_info info_of(const Region& region) {
  sennit_region_info info{.struct_size = sizeof info};
  check(sennit_region_query(region.registered.get(), &info));
  return info;
}

std::string handle_of(const Region& region) {
  const sennit_region_info info = info_of(region);
  return {static_cast<const char*>(info.handle), info.handle_size};
}

/// No exception may reach NIXL.
template <typename Call>
Status guarded(Call&& call) noexcept try {
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
    return Status::ok;
  } else {
    return call();
  }
} catch (...) {
  return report();
}

class Agent final : public BackEnd {
 public:
  explicit Agent(const Creation& creation) : BackEnd(creation), endpoint_(open_endpoint(creation)) {
    peers_.emplace(agent, std::make_shared<Peer>(endpoint_.get(), agent, sennit_address(endpoint_.get())));
  }

  Status register_mem(const Registration& memory, const Memory& kind, Region*& region) override {
    if (kind != Memory::host && kind != Memory::device) return Status::not_supported;
    return guarded([&] {
      auto made = std::make_unique<Region>(Region{memory.address, memory.size});
      sennit_region* registered = nullptr;
      check(sennit_register(endpoint_.get(), reinterpret_cast<void*>(memory.address), memory.size, 0,
                            &registered));
      made->registered.reset(registered);
      if (kind == Memory::device && memory.size > 0 && info_of(*made).kind == SENNIT_HOST) {
        throw Failure(Status::invalid,
                      "no GPU driver knows this VRAM. Register host memory as DRAM, or run sennit doctor.");
      }
      region = made.release();
    });
  }

  Status deregister_mem(Region* region) override { return unload_md(region); }

  Status unload_md(Region* region) override {
    delete region;
    return Status::ok;
  }

  Status get_public_data(const Region* region, std::string& handle) override {
    return guarded([&] { handle = handle_of(*region); });
  }

  Status load_local_md(Region* registered, Region*& region) override {
    return guarded([&] {
      region = load(agent, {registered->address, registered->size, 0, handle_of(*registered)});
    });
  }

  Status load_remote_md(const Registration& memory, const Memory& /*kind*/, const std::string& peer,
                        Region*& region) override {
    return guarded([&] { region = load(peer, memory); });
  }

  Status get_conn_info(std::string& address) override {
    return guarded([&] { address = sennit_address(endpoint_.get()); });
  }

  Status load_remote_conn_info(const std::string& peer, const std::string& address) override {
    return guarded([&] {
      auto made = std::make_shared<Peer>(endpoint_.get(), peer, address);
      const std::lock_guard lock(mutex_);
      peers_.insert_or_assign(peer, std::move(made));
    });
  }

  /// An agent waits only for itself, so that its own notifications are there at the next look.
  Status connect(const std::string& peer) override {
    return guarded([&] { find(peer)->connect(peer == agent ? SENNIT_FOREVER : 0); });
  }

  Status disconnect(const std::string& peer) override {
    const std::lock_guard lock(mutex_);
    peers_.erase(peer);
    return Status::ok;
  }

  Status prep_xfer(const Operation& operation, const Descriptors& local, const Descriptors& remote,
                   const std::string& peer, Transfer*& transfer, const PostOptions* /*post*/) override {
    return guarded([&] {
      const sennit_direction direction = operation == Operation::read ? SENNIT_READ : SENNIT_WRITE;
      transfer = new Transfer(find(peer), Blocks(direction, local.all, remote.all));
    });
  }

  Status post_xfer(const Operation& /*operation*/, const Descriptors& /*local*/,
                   const Descriptors& /*remote*/, const std::string& /*peer*/, Transfer*& transfer,
                   const PostOptions* post) override {
    return guarded([&] {
      if (post == nullptr || !post->notifies) return transfer->post(nullptr);
      return transfer->post(Notice(agent, post->notification).get());
    });
  }

  Status check_xfer(Transfer* transfer) override {
    return guarded([&] { return transfer->poll(); });
  }

  Status release_req_h(Transfer* transfer) override {
    delete transfer;
    return Status::ok;
  }

  Status get_notifs(Notifications& notifications) override {
    const auto take = [](void* all, sennit_peer* /*from*/, const sennit_notice* notice) {
      guarded([&] { static_cast<Notifications*>(all)->push_back(Notice::read(*notice)); });
    };
    // If one could not be delivered, a failure would make NIXL's callers drop the others too.
    guarded([&] {
      check(sennit_drain_notifications(endpoint_.get(), nullptr, 0, SENNIT_ANY_TAG, take, &notifications));
    });
    return Status::ok;
  }

  Status gen_notif(const std::string& peer, const std::string& bytes) override {
    return guarded([&] {
      const std::shared_ptr<Peer> to = find(peer);
      to->check(sennit_notify(endpoint_.get(), to->get(), Notice(agent, bytes).get(), nullptr));
    });
  }

 private:
  std::shared_ptr<Peer> find(const std::string& peer) {
    const std::lock_guard lock(mutex_);
    const auto found = peers_.find(peer);
    if (found == peers_.end())
      throw Failure(Status::not_found,
                    "NIXL agent " + peer + " has no SENNIT address here. Load its metadata.");
    return found->second;
  }

  Region* load(const std::string& peer, const Registration& memory) {
    const std::shared_ptr<Peer> owner = find(peer);
    auto made = std::make_unique<Region>(Region{memory.address, memory.size});
    sennit_remote* remote = nullptr;
    owner->check(
        sennit_attach(endpoint_.get(), owner->get(), memory.handle.data(), memory.handle.size(), 0, &remote));
    made->remote.reset(remote, sennit_remote_free);
    return made.release();
  }

  Endpoint endpoint_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Peer>> peers_;
};

BackEnd* create(const Creation* creation) {
  Agent* agent = nullptr;
  guarded([&] { agent = new Agent(*creation); });
  return agent;
}

}  // namespace
}  // namespace sennit::nixl

// There are no default options, since they would override FI_SENNIT_*.
extern "C" [[gnu::visibility("default")]] const sennit::nixl::Plugin sennit_nixl_plugin{
    .interface_version = 1,
    .create = sennit::nixl::create,
    .destroy = [](sennit::nixl::BackEnd* back_end) { delete back_end; },
    .name = [] { return "SENNIT"; },
    .version = sennit_version,
    .default_options = [] { return sennit::nixl::Options(); },
    .memories = sennit::nixl::BackEnd::memories};
