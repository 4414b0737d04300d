// Stands in the path between two of a scene's hosts. It keeps what it sees, and can spoil one TLS record.
#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/ip.hpp"
#include "os/descriptor.hpp"

namespace sennit::test {

/// A blocking socket that is connected to that address.
os::Descriptor dial_blocking(const SocketAddress& address);

class Relay {
 public:
  /// A spliced record is the one of the same number from the connection before.
  enum class Harm { changed, lengthened, dropped, repeated, spliced };

  Relay(const SocketAddress& listener, bool encrypted);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  /// On loopback.
  [[nodiscard]] std::string address() const;
  [[nodiscard]] std::size_t connections();
  /// What has come on that connection so far.
  std::string from_dialer(std::size_t connection);
  std::string from_listener(std::size_t connection);
  bool has_seen(std::string_view bytes);

  /// For the listener's next record on the latest connection whose body has about `size` bytes.
  void spoil(Harm harm, std::size_t size);

 private:
  struct Connection {
    os::Descriptor dialer;
    os::Descriptor listener;
    std::string up;
    std::string down;
    std::size_t passed = 0;  ///< Of `down`.
    std::vector<std::string> records;
  };

  void accept_all();
  void carry(std::size_t number, bool down);
  std::string take_down(std::size_t number);
  std::string harmed(std::size_t number, std::string record);

  SocketAddress target_;
  bool encrypted_;
  os::Descriptor socket_;
  std::mutex mutex_;
  std::deque<Connection> connections_;
  std::optional<Harm> harm_;
  std::size_t harmed_size_ = 0;
  std::vector<std::thread> carriers_;
  std::thread acceptor_{[this] { accept_all(); }};
};

}  // namespace sennit::test
