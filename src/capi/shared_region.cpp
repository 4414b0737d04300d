#include "capi/shared_region.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <thread>

#include "base/text.hpp"
#include "os/clock.hpp"
#include "os/mapping.hpp"

namespace sennit::native {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t huge_page = 2 * MiB;
// Advice that older C libraries do not name, and that older kernels refuse.
constexpr int populate_write = 23;
constexpr int collapse = 25;

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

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

SharedRegion::SharedRegion(std::size_t size) {
  check_fits(size);
  data_size_ = round_up(size, page_size());
  descriptor_ = os::create_shared_memory("sennit-region", data_size_ + page_size());
  map(descriptor_.get());
  // Scattered blocks are copied faster from huge pages. The kernel makes one only where a page exists.
  const std::size_t huge_size = data_size_ / huge_page * huge_page;
  for (std::size_t at = 0; at < huge_size; at += huge_page) data_[at] = std::byte{0};
  madvise(data_, huge_size, collapse);
  populate();
  control().state.store(State::open);
}

SharedRegion::SharedRegion(int descriptor, std::size_t size) : data_size_(round_up(size, page_size())) {
  // Memory that the peer could shrink would fault on access.
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(descriptor, &status) != 0 ||
      size >= static_cast<std::size_t>(status.st_size) ||
      data_size_ + page_size() != static_cast<std::size_t>(status.st_size)) {
    fail(Errc::protocol, "the peer passed something other than the sealed memory of its region");
  }
  map(descriptor);
  populate();
}

/// At a multiple of the huge page size, since only there can huge pages be mapped whole.
void SharedRegion::map(int descriptor) {
  const std::size_t size = data_size_ + page_size();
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

/// Takes the page faults now, so that no transfer does.
void SharedRegion::populate() const { madvise(data_, data_size_, populate_write); }

SharedRegion::~SharedRegion() {
  // Peers may keep their mappings for long, and those must not keep the pages.
  if (descriptor_ && generation_ == os::fork_generation()) madvise(data_, data_size_, MADV_REMOVE);
  munmap(data_, data_size_ + page_size());
}

void SharedRegion::close(State state) noexcept {
  control().state.store(state);
  const os::Time deadline = os::now() + 250ms;
  while (control().copiers.load() != 0 && os::now() < deadline) std::this_thread::sleep_for(20us);
}

}  // namespace sennit::native
