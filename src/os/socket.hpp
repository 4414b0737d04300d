// Stream sockets. Every one is non-blocking, and none raises SIGPIPE.
#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/ip.hpp"
#include "os/descriptor.hpp"

namespace sennit::os {

/// Nothing unless the bytes hold a whole IPv4 or IPv6 socket address.
std::optional<SocketAddress> from_sockaddr(const void* address, std::size_t size);
/// Returns the size used.
socklen_t to_sockaddr(const SocketAddress& address, sockaddr_storage& storage);

/// The addresses of a host name or IP address. Throws if there is none.
std::vector<Ip> resolve(const std::string& node);
/// The port for a number or a service name. Throws if there is none.
std::uint16_t resolve_port(const std::string& service);

// These four give an empty descriptor, with errno set, if they fail. A Unix name is a path if it starts with
// a slash, and is otherwise in the abstract name space.

/// The IP address :: means all addresses of both families, even on a host without IPv6.
Descriptor listen_tcp(const SocketAddress& address);
Descriptor listen_unix(const std::string& name);
/// The connection may still be under way; the socket turns writable when that ends.
Descriptor connect_tcp(const SocketAddress& address);
Descriptor connect_unix(const std::string& name);

Descriptor accept_from(int listener);
/// The errno with which a connection has failed, or 0.
int take_error(int socket);
SocketAddress local_address(int socket);
std::optional<SocketAddress> remote_address(int socket);
/// Whether a Unix connection was made by an abstract name, which only one network namespace can see.
bool is_abstract(int socket);
/// The process at the other end of a Unix socket; 0 if it is outside this PID namespace.
pid_t remote_process(int socket);
/// Whether this user runs the process at the other end of a Unix socket.
bool is_own_user(int socket);
/// The same, and it is in this PID namespace and has no privilege that we lack. So it is no other
/// container's.
bool is_trusted(int socket);

/// For options that are only wishes: a failure is ignored.
void set_option(int socket, int level, int name, int value);
/// Whether the shortest round trip so far is that of a cluster.
bool is_nearby(int socket);
/// BBR spaces segments out with a timer, which within a cluster only delays them, so where it is the system's
/// choice our TCP sockets start with Reno. This gives a connected socket BBR back.
void restore_pacing(int socket);
/// How many written bytes the other end's kernel has not acknowledged.
std::size_t unacknowledged(int socket);
/// Whether the other end has room for more, while segments are delayed or lost on the way.
bool network_limits(int socket);
bool hung_up(int socket);

// These return the count or -errno. A receive returns 0 at the end of the stream.

/// With `corked`, TCP keeps them back until the next send, uncork() or the end of this process.
ssize_t send_bytes(int socket, Bytes bytes, bool corked = false);
void uncork(int socket);
ssize_t send_segments(int socket, std::span<const iovec> segments, std::span<const int> descriptors = {});
ssize_t receive_bytes(int socket, MutableBytes bytes);
ssize_t receive_segments(int socket, std::span<const iovec> segments);
/// Appends the descriptors that came with the bytes. One lost for want of room appends an empty one.
ssize_t receive_descriptors(int socket, MutableBytes bytes, std::vector<Descriptor>& descriptors);

}  // namespace sennit::os
