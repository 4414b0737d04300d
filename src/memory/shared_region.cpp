#include "memory/shared_region.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <bit>
#include <thread>

#include "base/error.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "os/clock.hpp"
#include "os/mapping.hpp"

namespace sennit::memory {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t huge_page = 2 * MiB;
// Advice that older C libraries do not name, and that older kernels refuse.
constexpr int populate_write = 23;
constexpr int collapse = 25;

const auto page_size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
const std::size_t control_size = round_up(16 * KiB, page_size);

/// The kernel would accept any size, and end the process when the pages ran out.
void check_fits(std::size_t size) {
  struct sysinfo host {};
  if (sysinfo(&host) != 0) os::throw_errno("ask for the size of memory");
  const std::uint64_t total = (std::uint64_t{host.totalram} + host.totalswap) * host.mem_unit;
  if (size > total) {
    fail(Errc::exhausted, "cannot allocate {}: this host has {} MiB of memory", format_size(size),
         total / MiB);
  }
}

}  // namespace

struct SharedRegion::Ownership {
  os::Descriptor descriptor;
  std::uint32_t generation = os::fork_generation();
};

SharedRegion::SharedRegion(std::size_t size) : owned_(std::make_unique<Ownership>()) {
  check_fits(size);
  data_size_ = round_up(size, page_size);
  owned_->descriptor = os::create_shared_memory("sennit-region", data_size_ + control_size);
  map(descriptor());
  // Scattered blocks are copied faster from huge pages. The kernel makes one only where a page exists.
  const std::size_t huge_size = data_size_ / huge_page * huge_page;
  for (std::size_t at = 0; at < huge_size; at += huge_page) data_[at] = std::byte{0};
  madvise(data_, huge_size, collapse);
  populate();
  control().state.store(State::open);
}

SharedRegion::SharedRegion(int descriptor, std::size_t size, Writer writer)
    : data_size_(round_up(size, page_size)), writer_(writer) {
  const os::Descriptor passed = os::Descriptor::try_open([&] { return descriptor; });
  if (!passed) fail(Errc::exhausted, "its descriptor did not arrive. Raise RLIMIT_NOFILE (ulimit -n).");
  descriptor = passed.get();
  // Memory that the peer could shrink would fault on access.
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat status {};
  if (writer == Writer::none || seals < 0 || (seals & F_SEAL_SHRINK) == 0 ||
      fstat(descriptor, &status) != 0 || size >= static_cast<std::size_t>(status.st_size) ||
      data_size_ + control_size != static_cast<std::size_t>(status.st_size)) {
    fail(Errc::protocol, "the peer passed something other than the sealed memory of its region");
  }
  map(descriptor);
}

void SharedRegion::decline(int descriptor) {
  if (descriptor >= 0) ::close(descriptor);
}

int SharedRegion::descriptor() const { return owned_->descriptor.get(); }

/// At a multiple of the huge page size, since only there can huge pages be mapped whole.
void SharedRegion::map(int descriptor) {
  const std::size_t size = data_size_ + control_size;
  void* room = mmap(nullptr, size + huge_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) os::throw_errno("map a region");
  const auto address = reinterpret_cast<std::uintptr_t>(room);
  const std::size_t before = round_up(address, huge_page) - address;
  std::byte* start = static_cast<std::byte*>(room) + before;
  if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
    const int number = errno;
    munmap(room, size + huge_page);
    throw os::system_error("map a region", number);
  }
  if (before > 0) munmap(room, before);
  munmap(start + size, huge_page - before);
  data_ = start;
}

void SharedRegion::populate() const { madvise(data_, data_size_, populate_write); }

SharedRegion::~SharedRegion() {
  // Peers may keep their mappings for long, and those must not keep the pages.
  if (owned_ && owned_->generation == os::fork_generation())
    fallocate(descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(data_size_));
  munmap(data_, data_size_ + control_size);
}

void SharedRegion::close(State state) noexcept {
  // Pairs with Write::begin(): either the writer sees this state, or this sees the writer's count.
  control().state.store(state);
  const os::Time deadline = os::now() + 1ms;
  for (const Slot& slot : control().slots) {
    while (slot.count.load() != 0 && os::now() < deadline) std::this_thread::yield();
    const std::size_t count = std::min<std::size_t>(slot.count.load(), max_ranges);
    for (std::size_t i = 0; i < count; ++i) privatise(slot.ranges[i].load(std::memory_order_relaxed));
  }
}

void SharedRegion::privatise(Pages pages) const noexcept {
  const std::size_t offset = std::min(pages.first * page_size, data_size_);
  const std::size_t size = std::min(pages.count * page_size, data_size_ - offset);
  if (size == 0) return;
  if (mmap(data_ + offset, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, descriptor(),
           static_cast<off_t>(offset)) == MAP_FAILED) {
    return warn_once("privatise",
                     "a stopped peer may still write to a closed region, since its pages could "
                     "not be replaced. Raise vm.max_map_count.");
  }
  // A private page follows the file until it is first written to. Adding 0 loses no store of another thread.
  for (std::size_t at = offset; at < offset + size; at += page_size)
    __atomic_fetch_add(reinterpret_cast<volatile char*>(data_ + at), 0, __ATOMIC_RELAXED);
}

void SharedRegion::forget(Writer writer) noexcept {
  for (Slot& slot : control().slots) {
    if (slot.writer.load() != writer) continue;
    slot.count.store(0);
    slot.writer.store(Writer::none);
  }
}

SharedRegion::Write::Write(const SharedRegion& region) : region_(region) {
  auto& slots = region.control().slots;
  // Each peer starts elsewhere, with room for its second thread.
  const std::size_t first = 2 * static_cast<std::size_t>(region.writer_);
  for (std::size_t tried = 0; tried < slots.size() && slot_ == nullptr; ++tried) {
    Slot& slot = slots[(first + tried) % slots.size()];
    Writer free = Writer::none;
    if (slot.writer.compare_exchange_strong(free, region.writer_)) slot_ = &slot;
  }
}

SharedRegion::Write::~Write() {
  if (slot_ == nullptr) return;
  slot_->count.store(0, std::memory_order_release);
  slot_->writer.store(Writer::none, std::memory_order_release);
}

void SharedRegion::Write::name(const std::byte* start, std::size_t size) {
  const auto offset = static_cast<std::size_t>(start - region_.data_);
  const int shift = std::countr_zero(page_size);
  const auto first = static_cast<std::uint32_t>(offset >> shift);
  const auto end = static_cast<std::uint32_t>((offset + size + page_size - 1) >> shift);
  slot_->ranges.at(count_++).store({first, end - first}, std::memory_order_relaxed);
}

SharedRegion::State SharedRegion::Write::begin() {
  slot_->count.store(count_);
  return region_.state();
}

}  // namespace sennit::memory
