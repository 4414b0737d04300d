#include "reports.hpp"

#include <fmt/core.h>

#include <array>

namespace sennit::python {
namespace {

nb::object object_of(const Owner& owner, Peer peer) {
  return peer ? nb::cast(PyPeer{owner, std::move(peer)}) : nb::none();
}

}  // namespace

nb::list pending(const Owner& owner) {
  struct Open {
    sennit_request_info info;
    Peer peer;
    std::chrono::duration<double> age;
  };
  // No Python object is made during the walk, since a collection could drop requests.
  std::vector<Open> all;
  owner->flights.for_each([&](const Flight& flight) {
    sennit_request_info info{.struct_size = sizeof info};
    if (flight.request.get() == nullptr || sennit_request_query(flight.request.get(), &info) != SENNIT_OK ||
        info.status != SENNIT_PENDING) {
      return;
    }
    Peer peer(owner.get(), info.peer);
    sennit_peer_release(owner.get(), info.peer);
    all.push_back({info, std::move(peer), os::now() - flight.start});
  });
  nb::list records;
  for (auto& [info, peer, age] : all) {
    records.append(call("sennit._records", "Pending", info.kind, object_of(owner, std::move(peer)),
                        info.ignore == SENNIT_ANY_TAG ? nb::none() : nb::cast(info.tag), info.size,
                        info.moved, info.waits_for, age.count()));
  }
  return records;
}

nb::list unreceived(const Owner& owner) {
  struct Visit {
    const Owner& owner;
    nb::list records;
    std::exception_ptr failure;
  } visit{owner, {}, {}};
  const auto add = [](void* context, const sennit_envelope* envelope, int is_notification) {
    auto& [from, records, failure] = *static_cast<Visit*>(context);
    try {
      if (failure) return;
      records.append(call("sennit._records", "Unreceived", is_notification != 0 ? "notification" : "message",
                          object_of(from, {from.get(), envelope->peer}), envelope->tag, envelope->size));
    } catch (...) {
      failure = std::current_exception();
    }
  };
  check(sennit_list_unreceived(owner.get(), add, &visit));
  if (visit.failure) std::rethrow_exception(visit.failure);
  return visit.records;
}

nb::object totals(const PyEndpoint& endpoint) {
  sennit_endpoint_info info{.struct_size = sizeof info};
  check(sennit_endpoint_query(endpoint.endpoint.get(), &info));
  nb::dict errors;
  for (std::size_t status = 0; status < std::size(info.failures); ++status) {
    if (info.failures[status] > 0) errors[call("sennit._errors", "code_of", status)] = info.failures[status];
  }
  return call("sennit._records", "Totals", info.messages_sent, info.messages_received, info.bytes_sent,
              info.bytes_received, info.direct_bytes, info.device_direct_bytes, info.device_staged_bytes,
              info.peers_met, info.peers_lost, errors);
}

std::string size_text(std::size_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < units.size(); ++unit) size /= 1024;
  return fmt::format("{:.4g} {}", size, units[unit]);
}

std::string count_text(std::size_t count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string peer_text(const Peer& peer) {
  const std::string name = peer.name();
  return name.empty() ? fmt::format("peer {}", peer.id()) : fmt::format("peer '{}'", name);
}

/// The address is a secret, so it stays out.
nb::object repr_of_endpoint(const PyEndpoint& endpoint) {
  const std::uint16_t port = endpoint.endpoint.port();
  return text_of(fmt::format(
      "<sennit.Endpoint{}{}, {}>", endpoint.name.empty() ? "" : " '" + endpoint.name + "'",
      port == 0 ? " on this host only" : fmt::format(" on port {}", port),
      endpoint.closed ? "closed" : count_text(sennit_peers(endpoint.endpoint.get(), nullptr, 0), "peer")));
}

nb::object repr_of_peer(const PyPeer& peer) {
  return text_of(fmt::format("<sennit.Peer {} over {}{}>", peer_text(peer.peer).substr(sizeof "peer"),
                             peer.peer.path().link, peer.peer.alive() ? "" : ", lost"));
}

nb::object repr_of_request(const PyRequest& request) {
  const sennit_status status = request.status();
  if (status == SENNIT_OK) return text_of("<sennit.Request: done>");
  if (status != SENNIT_PENDING)
    return nb::str("<sennit.Request: failed, {}>").format(call("sennit._errors", "code_of", int{status}));
  std::array<char, 512> text{};
  sennit_describe(request.owner().get(), request.get(), text.data(), text.size());
  return text_of(fmt::format("<sennit.Request: {}>", text.data()));
}

nb::object repr_of_status(const PyStatus& status) {
  constexpr std::size_t most_shown = 40;
  const auto data = nb::borrow<nb::bytes>(status.data);
  std::string more;
  if (!status.source.is_none()) more += fmt::format(", source={}", nb::repr(status.source).c_str());
  if (data.size() > 0) {
    more += fmt::format(", data={}{}",
                        nb::repr(nb::bytes(data.data(), std::min(data.size(), most_shown))).c_str(),
                        data.size() > most_shown ? "..." : "");
  }
  return text_of(fmt::format("Status(size={}, tag={}, value={}{}, duration={:.3g})", status.size, status.tag,
                             status.value, more, status.duration));
}

}  // namespace sennit::python
