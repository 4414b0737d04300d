// Two threads on the shipped ring. It uses no library, so that `run` can build it for another processor.
#include "transport/shm/ring.hpp"

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

using namespace sennit;
using namespace sennit::transport::shm;

/// Enough for the 16-bit sequence number to wrap in each half of a run.
constexpr std::uint32_t frame_count = 140'000;

void require(bool holds, const char* complaint, std::uint32_t frame) {
  if (holds) return;
  std::fprintf(stderr, "frame %u: %s\n", frame, complaint);
  std::_Exit(1);
}

/// Mostly around the size that a slot holds, and sometimes up to the largest.
std::uint32_t size_of(std::uint32_t frame, Geometry geometry) {
  const std::uint32_t mixed = frame * 2654435761U >> 8;
  if (frame % 1000 == 0) return geometry.max_body();
  return mixed % (frame % 16 == 0 ? geometry.max_body() : 260);
}

/// Halfway, the ring moves to the geometry `later`.
void run(Geometry geometry, Geometry later) {
  struct alignas(page) Page {
    std::array<std::byte, page> bytes;
  };
  std::vector<Page> pages(later.size() / page);
  auto* memory = reinterpret_cast<std::byte*>(pages.data());
  std::vector<std::byte> pattern(geometry.max_body() + 251);
  for (std::size_t at = 0; at < pattern.size(); ++at) pattern[at] = static_cast<std::byte>(at * 7 + at / 256);

  const std::jthread writing([&] {
    Writer writer(memory, geometry);
    for (std::uint32_t frame = 0; frame < frame_count; ++frame) {
      const std::uint32_t size = size_of(frame, geometry);
      std::byte* body = nullptr;
      while ((body = writer.reserve(size)) == nullptr) std::this_thread::yield();
      copy_bytes(body, &pattern[frame % 251], size);
      writer.commit({size, wire::Type::message, static_cast<std::uint8_t>(frame)});
      if (frame == frame_count / 2) writer.move_to(later);
      // None of these may touch a frame that is still to be read.
      if (writer.starts_batch()) writer.prepare_batch();
      writer.prepare_answer();
      writer.prepare_body(size);
    }
  });

  Reader reader(memory, geometry);
  wire::Header header{};
  for (std::uint32_t frame = 0; frame < frame_count; ++frame) {
    while (!reader.peek(header)) {
      reader.release();
      std::this_thread::yield();
    }
    require(header.size == size_of(frame, geometry) && header.flags == frame % 256, "wrong header", frame);
    require(std::memcmp(reader.take(header), &pattern[frame % 251], header.size) == 0, "wrong body", frame);
    if (frame == frame_count / 2) reader.follow_to(later);
    if (frame % 3 == 0) reader.release();
  }
  require(!reader.peek(header), "it was never written", frame_count);
}

}  // namespace

int main() {
  run({128, 32 * KiB}, {1024, 512 * KiB});
  run({1024, 512 * KiB}, {16384, MiB});
}
