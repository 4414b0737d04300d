// What a peer on this host can write: its setup, the ring, and the words of grants and loans.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "end.hpp"
#include "os/mapping.hpp"
#include "os/socket.hpp"
#include "transport/shm/loan.hpp"
#include "transport/shm/ring.hpp"
#include "transport/shm/shm_link.hpp"

namespace sennit::fuzz {
namespace {

constexpr std::size_t buffer_size = 20 * KiB;
std::array<std::byte, buffer_size> peers_buffer;

/// A stopped copy of this process, whose memory may take any write. It ends with this one.
pid_t stopped_child() {
  const pid_t child = fork();
  require(child >= 0, "no child");
  if (child > 0) return waitpid(child, nullptr, WUNTRACED);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  raise(SIGSTOP);
  _exit(0);
}

/// Often a value that could be right.
std::uint64_t plausible_word(Input& input) {
  const std::uint8_t kind = input.number() % 4;
  if (kind == 0) return reinterpret_cast<std::uintptr_t>(peers_buffer.data()) + input.number();
  if (kind == 1) return input.number<std::uint16_t>();
  if (kind == 2) return input.number<std::uint64_t>();
  const std::uint64_t fields = input.number();
  return (fields & 3) | (fields >> 2 & 7) << 32 | (fields >> 5) << 48;
}

}  // namespace

/// The peer overwrites any word of a ring at any time. Both sides must stay inside its memory.
void ring(Input input) {
  using namespace transport::shm;
  constexpr Geometry geometry{64, 32 * KiB};
  struct alignas(page) Page {
    std::array<std::byte, page> bytes;
  };
  std::vector<Page> pages(geometry.size() / page);
  auto* memory = reinterpret_cast<std::byte*>(pages.data());
  const auto check = [&](const std::byte* body, std::size_t size) {
    require(body >= memory + Geometry::slots_offset && body + size <= memory + geometry.size(),
            "a body is outside its ring");
  };
  Reader reader(memory, geometry);
  Writer writer(memory, geometry);
  for (std::uint16_t taken = 0; !input.empty();) {
    wire::Header header{input.number<std::uint32_t>(), wire::Type::message, 0,
                        static_cast<std::uint16_t>(taken + 1)};
    switch (const std::uint8_t action = input.number(); action % 4) {
      case 0:
        store(memory + Geometry::slots_offset + taken * Geometry::stride % geometry.slots * sizeof(Slot),
              header);
        break;
      case 1:
        (action < 128 ? writer.control().slots_read : writer.control().bytes_read) =
            input.number<std::uint64_t>();
        break;
      case 2:
        header.size %= geometry.max_body() + 1;
        if (const std::byte* body = writer.reserve(header.size)) {
          check(body, header.size);
          writer.commit(header);
        }
        break;
      default:
        if (!reader.peek(header)) break;
        const std::byte* body = reader.take(header);
        if (body == nullptr) return;
        check(body, header.size);
        reader.release();
        ++taken;
    }
  }
}

/// Any bytes and descriptors in place of the handshake. If the link agrees, it must be able to fill the ring.
void shm_setup(Input input) {
  auto [near, far] = socket_pair();
  End end(transport::make_shm_link, {.attach = false});
  end.link->adopt({.socket = std::move(near), .local = true});
  std::vector<os::Descriptor> files;
  std::vector<int> numbers;
  for (unsigned count = input.number() % 4; count > 0; --count) {
    const std::size_t pages = input.number();
    files.push_back(pages == 0 ? std::move(socket_pair()[0])
                               : os::create_shared_memory("fuzz", pages * 4 * KiB));
    numbers.push_back(files.back().get());
  }
  for (Bytes bytes; !(bytes = input.take(1 + input.number() % 64)).empty(); numbers.clear()) {
    const iovec segment{const_cast<std::byte*>(bytes.data()), bytes.size()};
    os::send_segments(far.get(), {&segment, 1}, numbers);
    end.settle();
  }
  for (std::byte* body = nullptr;
       end.channel != nullptr && (body = end.channel->reserve(end.max_body)) != nullptr;) {
    std::memset(body, 1, end.max_body);
    end.channel->commit({static_cast<std::uint32_t>(end.max_body), wire::Type::message}, false);
  }
  far.reset();
  end.settle();
  require(end.closed, "the end of the socket was not reported");
}

/// The peer overwrites grants and loans at any time. No copy may leave the buffers of this end.
void attach(Input input) {
  using namespace transport::shm;
  static const pid_t peer = stopped_child();
  const auto sockets = socket_pair();
  const auto inbound = std::make_unique<Control>();
  const auto outbound = std::make_unique<Control>();
  Blob bytes(buffer_size);
  const iovec segment{bytes.data(), bytes.size()};
  const memory::Buffer buffer{{&segment, 1}, bytes.size()};
  Attach own(*inbound, *outbound, sockets[0].get(), {peer, true, true});
  Lender lender(*outbound);
  std::vector<transport::ExposureId> exposures;
  for (std::uint64_t pulls = 0; !input.empty();) {
    const std::uint8_t action = input.number();
    Control& control = action < 128 ? *inbound : *outbound;
    Grant& grant = control.grants[action / 8 % 2];
    const std::array words{&grant.claims, &grant.helped, &grant.address,
                           &grant.size,   &grant.chunk,  &control.loan};
    std::array<std::uint64_t, 4> ticket{};
    MutableBytes room = std::as_writable_bytes(std::span(ticket));
    switch (action % 8) {
      case 0:
        words[input.number() % words.size()]->store(plausible_word(input));
        break;
      case 1:
        if (const auto exposure = own.expose(buffer, room)) exposures.push_back(*exposure);
        break;
      case 2:
        if (exposures.empty()) break;
        own.withdraw(exposures.back());
        exposures.pop_back();
        break;
      case 3:
        for (std::uint64_t& word : ticket) word = plausible_word(input);
        own.pull(transport::PullId{++pulls}, room.first(action < 128 ? 24 : input.number() % 32), buffer);
        break;
      case 4:
        own.abandon(transport::PullId{input.number()});
        break;
      case 5:
        take_loan(*inbound, own, {plausible_word(input), plausible_word(input), plausible_word(input)},
                  buffer.segments);
        break;
      case 6:
        lender.is_open() ? static_cast<void>(lender.check({})) : static_cast<void>(lender.open(segment, {}));
        break;
      default:
        own.advance();
    }
  }
}

}  // namespace sennit::fuzz
