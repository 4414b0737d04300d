#include "os/socket.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "base/text.hpp"
#include "os/process.hpp"

namespace sennit::os {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr std::size_t max_descriptors = 4;
constexpr std::uint32_t nearby_us = 1000;

struct alignas(cmsghdr) Control {
  std::array<std::byte, CMSG_SPACE(max_descriptors * sizeof(int))> bytes{};
};

Descriptor open_socket(int family) {
  return Descriptor::try_open([&] { return socket(family, SOCK_STREAM | socket_flags, 0); });
}

std::string congestion_control_of(int socket) {
  std::array<char, 17> name{};
  socklen_t size = name.size() - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  return name.data();
}

void set_congestion_control(int socket, std::string_view name) {
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), static_cast<socklen_t>(name.size()));
}

bool paces(std::string_view congestion_control) { return congestion_control.starts_with("bbr"); }

/// A socket that has once been connected under BBR is paced for good, so it must be replaced this early.
/// Every process may choose Reno, and accepted sockets inherit it. No path over 1 ms has been measured.
Descriptor open_tcp_socket(int family) {
  Descriptor socket = open_socket(family);
  if (socket && paces(congestion_control_of(socket.get()))) set_congestion_control(socket.get(), "reno");
  return socket;
}

template <typename Address>
sockaddr* generic(Address& address) {
  return reinterpret_cast<sockaddr*>(&address);
}

Descriptor listen_on(Descriptor socket, const sockaddr* address, socklen_t size) {
  if (socket && (bind(socket.get(), address, size) != 0 || listen(socket.get(), SOMAXCONN) != 0))
    socket.reset();
  return socket;
}

Descriptor connect_to(Descriptor socket, const sockaddr* address, socklen_t size) {
  if (socket && connect(socket.get(), address, size) != 0 && errno != EINPROGRESS) socket.reset();
  return socket;
}

/// 0, with errno set, if the name is too long.
socklen_t to_unix(const std::string& name, sockaddr_un& address) {
  errno = ENAMETOOLONG;
  if (name.size() >= sizeof address.sun_path) return 0;
  address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + (name.starts_with('/') ? 0 : 1), name.size());
  return static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.size() + 1);
}

// Data calls go through syscall(): the C library's wrappers are cancellation points, which costs two atomic
// operations a call and could unwind a thread in the middle of a frame.
ssize_t result(long count) { return count < 0 ? -errno : count; }

msghdr message_of(std::span<const iovec> segments) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(segments.data());
  message.msg_iovlen = segments.size();
  return message;
}

ucred credentials_of(int socket) {
  ucred credentials{0, static_cast<uid_t>(-1)};
  socklen_t size = sizeof credentials;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials;
}

tcp_info state_of(int socket) {
  tcp_info state{};
  socklen_t size = sizeof state;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &size);
  return state;
}

}  // namespace

std::optional<SocketAddress> from_sockaddr(const void* address, std::size_t size) {
  const auto* bytes = static_cast<const std::byte*>(address);
  if (size >= sizeof(sockaddr_in) && load<sa_family_t>(bytes) == AF_INET) {
    const auto v4 = load<sockaddr_in>(bytes);
    return SocketAddress{Ip::from(bytes_of(v4.sin_addr)), ntohs(v4.sin_port)};
  }
  if (size >= sizeof(sockaddr_in6) && load<sa_family_t>(bytes) == AF_INET6) {
    const auto v6 = load<sockaddr_in6>(bytes);
    Ip ip = Ip::from(bytes_of(v6.sin6_addr));
    if (ip.is_link_local()) ip.scope = v6.sin6_scope_id;
    return SocketAddress{ip, ntohs(v6.sin6_port)};
  }
  return std::nullopt;
}

socklen_t to_sockaddr(const SocketAddress& address, sockaddr_storage& storage) {
  auto* bytes = reinterpret_cast<std::byte*>(&storage);
  const std::byte* ip = address.ip.bytes().data();
  const std::byte* end = address.ip.is_v4()
                             ? store(bytes, sockaddr_in{AF_INET, htons(address.port), load<in_addr>(ip)})
                             : store(bytes, sockaddr_in6{AF_INET6, htons(address.port), 0, load<in6_addr>(ip),
                                                         address.ip.scope});
  return static_cast<socklen_t>(end - bytes);
}

std::vector<Ip> resolve(const std::string& node) {
  if (const auto ip = Ip::parse(node)) return {*ip};
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int status = getaddrinfo(node.c_str(), nullptr, &hints, &list); status != 0) {
    fail(Errc::invalid_argument, "cannot resolve the host name '{}': {}. Check it, or give an IP address.",
         node, gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  std::vector<Ip> ips;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    const auto address = from_sockaddr(entry->ai_addr, entry->ai_addrlen);
    if (address && std::ranges::count(ips, address->ip) == 0) ips.push_back(address->ip);
  }
  if (ips.empty()) fail(Errc::invalid_argument, "the host name '{}' has no IP address", node);
  return ips;
}

std::uint16_t resolve_port(const std::string& service) {
  const auto number = parse_count(service);
  if (number && *number <= UINT16_MAX) return static_cast<std::uint16_t>(*number);
  servent entry{};
  servent* found = nullptr;
  std::array<char, 1024> room{};
  if (getservbyname_r(service.c_str(), "tcp", &entry, room.data(), room.size(), &found) != 0 ||
      found == nullptr) {
    fail(Errc::invalid_argument, "'{}' is no port. Give a number up to 65535 or a service name.", service);
  }
  return ntohs(static_cast<std::uint16_t>(entry.s_port));
}

Descriptor listen_tcp(const SocketAddress& address) {
  sockaddr_storage storage{};
  const socklen_t size = to_sockaddr(address, storage);
  Descriptor socket = open_tcp_socket(storage.ss_family);
  if (!socket && errno == EAFNOSUPPORT && address.ip == Ip{}) {
    return listen_tcp({Ip::from(bytes_of(INADDR_ANY)), address.port});
  }
  if (!socket) return socket;
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (storage.ss_family == AF_INET6) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return listen_on(std::move(socket), generic(storage), size);
}

Descriptor listen_unix(const std::string& name) {
  sockaddr_un address{};
  const socklen_t size = to_unix(name, address);
  return size == 0 ? Descriptor() : listen_on(open_socket(AF_UNIX), generic(address), size);
}

Descriptor connect_tcp(const SocketAddress& address) {
  sockaddr_storage storage{};
  const socklen_t size = to_sockaddr(address, storage);
  Descriptor socket = connect_to(open_tcp_socket(storage.ss_family), generic(storage), size);
  // While nobody listens on a port of this host, the kernel may pick that same port for our end, and TCP then
  // joins the socket to itself. A reset frees the port for the server at once.
  if (socket && local_address(socket.get()) == address) {
    const linger reset{.l_onoff = 1};
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    socket.reset();
    errno = ECONNREFUSED;
  }
  return socket;
}

Descriptor connect_unix(const std::string& name) {
  sockaddr_un address{};
  const socklen_t size = to_unix(name, address);
  return size == 0 ? Descriptor() : connect_to(open_socket(AF_UNIX), generic(address), size);
}

Descriptor accept_from(int listener) {
  return Descriptor::try_open([&] { return accept4(listener, nullptr, nullptr, socket_flags); });
}

int take_error(int socket) {
  int number = 0;
  socklen_t size = sizeof number;
  return getsockopt(socket, SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

SocketAddress local_address(int socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  if (getsockname(socket, generic(storage), &size) != 0) throw_errno("read a socket's address");
  return from_sockaddr(&storage, size).value_or(SocketAddress{});
}

std::optional<SocketAddress> remote_address(int socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  return getpeername(socket, generic(storage), &size) == 0 ? from_sockaddr(&storage, size) : std::nullopt;
}

bool is_abstract(int socket) {
  return std::ranges::any_of(std::array{&getsockname, &getpeername}, [&](auto* name_of) {
    sockaddr_un address{};
    socklen_t size = sizeof address;
    return name_of(socket, generic(address), &size) == 0 && address.sun_path[0] == 0 &&
           address.sun_path[1] != 0;
  });
}

pid_t remote_process(int socket) { return credentials_of(socket).pid; }

bool is_own_user(int socket) { return credentials_of(socket).uid == geteuid(); }

bool is_trusted(int socket) {
  const ucred other = credentials_of(socket);
  struct stat theirs {};
  return other.uid == geteuid() && other.pid > 0 &&
         stat(fmt::format("/proc/{}/ns/pid", other.pid).c_str(), &theirs) == 0 &&
         theirs.st_ino == pid_namespace();
}

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

bool is_nearby(int socket) { return state_of(socket).tcpi_min_rtt <= nearby_us; }

void restore_pacing(int socket) {
  const std::string usual = congestion_control_of(open_socket(AF_INET).get());
  if (paces(usual)) set_congestion_control(socket, usual);
}

std::size_t unacknowledged(int socket) {
  int count = 0;
  return ioctl(socket, SIOCOUTQ, &count) == 0 ? static_cast<std::size_t>(count) : 0;
}

bool network_limits(int socket) {
  constexpr std::uint32_t queueing_us = 300;
  const tcp_info state = state_of(socket);
  // A peer that is slow to read is slow to acknowledge too, but nearby it leaves nothing waiting to be sent.
  const bool held_back = state.tcpi_notsent_bytes > 0 || state.tcpi_min_rtt > nearby_us;
  return state.tcpi_snd_wnd >= 48 * KiB && held_back &&
         (state.tcpi_rtt >= queueing_us || state.tcpi_ca_state != TCP_CA_Open);
}

bool hung_up(int socket) {
  pollfd entry{.fd = socket, .events = POLLRDHUP};
  return poll(&entry, 1, 0) > 0;
}

ssize_t send_bytes(int socket, Bytes bytes, bool corked) {
  const int flags = MSG_NOSIGNAL | (corked ? MSG_MORE : 0);
  return result(syscall(SYS_sendto, socket, bytes.data(), bytes.size(), flags, nullptr, 0));
}

void uncork(int socket) { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

ssize_t send_segments(int socket, std::span<const iovec> segments, std::span<const int> descriptors) {
  if (descriptors.size() > max_descriptors) return -EINVAL;
  msghdr message = message_of(segments);
  Control control;
  if (!descriptors.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  return result(syscall(SYS_sendmsg, socket, &message, MSG_NOSIGNAL));
}

ssize_t receive_bytes(int socket, MutableBytes bytes) {
  return result(syscall(SYS_recvfrom, socket, bytes.data(), bytes.size(), 0, nullptr, nullptr));
}

ssize_t receive_segments(int socket, std::span<const iovec> segments) {
  msghdr message = message_of(segments);
  return result(syscall(SYS_recvmsg, socket, &message, 0));
}

ssize_t receive_descriptors(int socket, MutableBytes bytes, std::vector<Descriptor>& descriptors) {
  const iovec segment{bytes.data(), bytes.size()};
  msghdr message = message_of({&segment, 1});
  Control control;
  message.msg_control = &control;
  message.msg_controllen = sizeof control;
  const ssize_t count = result(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (count < 0) return count;
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    const auto* numbers = reinterpret_cast<const std::byte*>(CMSG_DATA(header));
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      descriptors.push_back(Descriptor::try_open([&] { return load<int>(numbers + at); }));
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) descriptors.emplace_back();
  return count;
}

}  // namespace sennit::os
