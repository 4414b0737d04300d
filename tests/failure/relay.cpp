#include "failure/relay.hpp"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>

#include "os/socket.hpp"

namespace sennit::test {
namespace {

os::Descriptor blocking(os::Descriptor socket) {
  fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

}  // namespace

os::Descriptor dial_blocking(const SocketAddress& address) {
  os::Descriptor socket = os::connect_tcp(address);
  pollfd connected{socket.get(), POLLOUT};
  poll(&connected, 1, 30'000);
  return blocking(std::move(socket));
}

Relay::Relay(const SocketAddress& listener, bool encrypted)
    : target_(listener), encrypted_(encrypted), socket_(blocking(os::listen_tcp({Ip::loopback4(), 0}))) {}

Relay::~Relay() {
  shutdown(socket_.get(), SHUT_RDWR);
  acceptor_.join();
  for (const Connection& connection : connections_) shutdown(connection.dialer.get(), SHUT_RDWR);
  for (std::thread& carrier : carriers_) carrier.join();
}

std::string Relay::address() const { return os::local_address(socket_.get()).text(); }

std::size_t Relay::connections() {
  const std::lock_guard lock(mutex_);
  return connections_.size();
}

std::string Relay::from_dialer(std::size_t connection) {
  const std::lock_guard lock(mutex_);
  return connections_.at(connection).up;
}

std::string Relay::from_listener(std::size_t connection) {
  const std::lock_guard lock(mutex_);
  return connections_.at(connection).down;
}

bool Relay::has_seen(std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(connections_, [&](const Connection& one) {
    return one.up.find(bytes) != std::string::npos || one.down.find(bytes) != std::string::npos;
  });
}

void Relay::spoil(Harm harm, std::size_t size) {
  const std::lock_guard lock(mutex_);
  harm_ = harm;
  harmed_size_ = size;
}

void Relay::accept_all() {
  // It waits outside accept_from(), which keeps other threads from opening descriptors.
  for (pollfd ready{socket_.get(), POLLIN}; poll(&ready, 1, -1) == 1 && ready.revents == POLLIN;) {
    Connection made{blocking(os::accept_from(socket_.get())), dial_blocking(target_)};
    const std::lock_guard lock(mutex_);
    connections_.push_back(std::move(made));
    for (const bool down : {false, true})
      carriers_.emplace_back([this, down, number = connections_.size() - 1] { carry(number, down); });
  }
}

void Relay::carry(std::size_t number, bool down) {
  std::unique_lock lock(mutex_);
  Connection& connection = connections_[number];
  const int from = (down ? connection.listener : connection.dialer).get();
  const int to = (down ? connection.dialer : connection.listener).get();
  lock.unlock();
  std::vector<char> room(64 * KiB);
  for (ssize_t size = 0; (size = recv(from, room.data(), room.size(), 0)) > 0;) {
    std::string bytes(room.data(), size);
    lock.lock();
    (down ? connection.down : connection.up) += bytes;
    if (down && encrypted_) bytes = take_down(number);
    lock.unlock();
    if (send(to, bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0) break;
  }
  shutdown(to, SHUT_RDWR);
}

/// The records that have become whole.
std::string Relay::take_down(std::size_t number) {
  constexpr std::size_t challenge_size = 96;
  Connection& connection = connections_[number];
  std::string out;
  for (;;) {
    const std::string_view left = std::string_view(connection.down).substr(connection.passed);
    if (left.size() < 5) return out;
    const bool opens = left.starts_with('S');
    const std::size_t size =
        opens ? challenge_size : 5 + (std::uint8_t(left[3]) << 8 | std::uint8_t(left[4]));
    if (left.size() < size) return out;
    connection.passed += size;
    const std::string piece(left.substr(0, size));
    out += opens ? piece : harmed(number, piece);
  }
}

std::string Relay::harmed(std::size_t number, std::string record) {
  std::vector<std::string>& records = connections_[number].records;
  records.push_back(record);
  if (!harm_ || number + 1 < connections_.size() || record.size() < harmed_size_ ||
      record.size() > harmed_size_ + 200) {
    return record;
  }
  switch (std::exchange(harm_, std::nullopt).value()) {
    case Harm::changed:
      record[record.size() / 2] ^= 1;
      return record;
    case Harm::lengthened:
      return record.replace(3, 2, {0x41, 0});  // The most that TLS allows.
    case Harm::dropped:
      return "";
    case Harm::repeated:
      return record + record;
    case Harm::spliced:
      break;
  }
  const std::vector<std::string>& others = connections_.at(number - 1).records;
  return others[std::min(records.size(), others.size()) - 1];
}

}  // namespace sennit::test
