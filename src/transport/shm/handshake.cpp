#include "transport/shm/handshake.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "os/process.hpp"
#include "os/socket.hpp"

namespace sennit::transport::shm {

struct Handshake::Setup {
  std::uint8_t willing;  ///< If so, the ring's and the doorbell's descriptors come with this.
  std::array<std::uint8_t, 3> unused;
  std::uint32_t bell;
  Geometry geometry;
  std::uint64_t pid_namespace;
  std::uint64_t probe;  ///< The address of the probe word; 0 if the sender does not want to be attached to.
};

struct Handshake::Answer {
  std::uint8_t mapped;
  std::uint8_t attaches;
};

namespace {

constexpr std::uint64_t probe_word = 0x3f74696e6e6573;

[[noreturn]] void fail_as_closed() {
  fail(Errc::peer_lost, "it closed the connection while shared memory was set up");
}

void check_sent(ssize_t count) {
  if (count == -EPIPE || count == -ECONNRESET) fail_as_closed();
  if (count < 0) throw os::system_error("pass shared memory to the peer", static_cast<int>(-count));
}

}  // namespace

Handshake::Handshake(int socket, const Terms& terms)
    : socket_(socket),
      attach_(terms.attach),
      doorbell_(terms.doorbell),
      bell_(terms.bell),
      give_up_at_(os::now() + std::chrono::seconds(2)),
      refusal_(terms.refusal) {
  try {
    if (refusal_.empty()) {
      ring_ = os::create_shared_memory("sennit-ring", std::max(terms.geometry.size(), terms.room));
      shared_.inbound = os::Mapping(ring_.get());
    }
  } catch (const Error& error) {
    refusal_ = error.what();
  }
  shared_.inbound_geometry = terms.geometry;
  set_up_ = send_setup();
}

// The descriptors that all of a user's processes have in flight count against RLIMIT_NOFILE, which many ranks
// that meet at once exceed for a moment.
bool Handshake::send_setup() {
  const Setup setup{.willing = refusal_.empty(),
                    .bell = bell_,
                    .geometry = shared_.inbound_geometry,
                    .pid_namespace = os::pid_namespace(),
                    .probe = attach_ ? reinterpret_cast<std::uintptr_t>(&probe_word) : 0};
  const iovec segment{const_cast<Setup*>(&setup), sizeof setup};
  const std::array descriptors{ring_.get(), doorbell_};
  const ssize_t count =
      os::send_segments(socket_, {&segment, 1}, std::span(descriptors).first(refusal_.empty() ? 2 : 0));
  if (count != -ETOOMANYREFS) {
    check_sent(count);
    ring_.reset();
  } else if (os::now() >= give_up_at_) {
    refusal_ = os::system_error("pass shared memory to the peer", ETOOMANYREFS).what();
  }
  return count >= 0;
}

Handshake::Outcome Handshake::advance() {
  std::vector<os::Descriptor> descriptors;
  if (const auto setup = heard_ ? std::nullopt : receive<Setup>(descriptors)) {
    heard_ = true;
    try {
      if (refusal_.empty()) accept(*setup, descriptors);
    } catch (const Error& error) {
      refusal_ = error.what();
    }
  }
  set_up_ = set_up_ || send_setup();
  if (!set_up_ || !heard_) return Outcome::waiting;
  if (!std::exchange(answered_, true))
    check_sent(os::send_bytes(socket_, bytes_of(Answer{refusal_.empty(), shared_.rights.ours})));
  const auto answer = receive<Answer>(descriptors);
  if (!answer) return Outcome::waiting;
  shared_.rights.theirs = attach_ && answer->attaches != 0;
  if (refusal_.empty() && answer->mapped == 0)
    refusal_ = "the peer could not map shared memory; it may be at its limit RLIMIT_NOFILE or RLIMIT_AS";
  return refusal_.empty() ? Outcome::agreed : Outcome::declined;
}

// Each message is written by one call to a Unix socket with room to spare, so it arrives whole.
template <typename Message>
std::optional<Message> Handshake::receive(std::vector<os::Descriptor>& descriptors) {
  Message message{};
  const ssize_t count =
      os::receive_descriptors(socket_, std::as_writable_bytes(std::span(&message, 1)), descriptors);
  if (count == -EAGAIN) return std::nullopt;
  if (count != sizeof message) fail_as_closed();
  return message;
}

void Handshake::accept(const Setup& setup, const std::vector<os::Descriptor>& descriptors) {
  if (setup.willing == 0) fail(Errc::exhausted, "the peer could not create shared memory");
  if (descriptors.size() != 2 || !descriptors[0] || !descriptors[1]) {
    throw os::system_error("receive the peer's shared memory", EMFILE);
  }
  shared_.outbound = os::Mapping(descriptors[0].get());
  shared_.doorbell = os::Mapping(descriptors[1].get());
  if (!setup.geometry.valid() || shared_.outbound.size() < setup.geometry.size() ||
      shared_.doorbell.size() < sizeof(Doorbell) || setup.bell >= Doorbell::bells) {
    fail(Errc::protocol, "the peer described its shared memory wrongly");
  }
  shared_.outbound_geometry = setup.geometry;
  shared_.bell = setup.bell;
  probe(setup);
}

void Handshake::probe(const Setup& setup) {
  if (!attach_ || setup.probe == 0) {
    shared_.attach_remark = "FI_SENNIT_ATTACH is off";
    return;
  }
  const pid_t process = os::remote_process(socket_);
  if (process == 0 || setup.pid_namespace == 0 || setup.pid_namespace != os::pid_namespace()) {
    shared_.attach_remark = "the peer is in another PID namespace";
    return;
  }
  shared_.rights.process = process;
  std::uint64_t word = 0;
  const iovec remote{reinterpret_cast<void*>(setup.probe), sizeof word};  // NOLINT(performance-no-int-to-ptr)
  const ssize_t count = os::read_process(process, {&word, sizeof word}, &remote);
  shared_.rights.ours = word == probe_word;
  if (shared_.rights.ours) return;
  shared_.attach_remark =
      fmt::format("cross-memory attach is refused: {}",
                  std::generic_category().message(count < 0 ? static_cast<int>(-count) : EIO));
}

}  // namespace sennit::transport::shm
