#include "board.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace gpu_double {
namespace {

constexpr std::size_t device_size = std::size_t{4} << 30;
constexpr std::string_view label = "gpu-double-";

bool overlap(Address a, std::size_t a_size, Address b, std::size_t b_size) {
  return a < b + b_size && b < a + a_size;
}

/// Takes over the descriptor.
std::shared_ptr<Physical> adopt(int descriptor) {
  if (descriptor < 0) return nullptr;
  auto physical = std::make_shared<Physical>();
  physical->descriptor = descriptor;
  std::array<char, 128> link{};
  struct stat status {};
  if (readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), link.data(), link.size() - 1) < 0 ||
      fstat(descriptor, &status) != 0) {
    return nullptr;
  }
  const std::size_t at = std::string_view(link.data()).find(label);
  if (at == std::string_view::npos) return nullptr;
  physical->device = link[at + label.size()] - '0';
  physical->size = static_cast<std::size_t>(status.st_size);
  physical->inode = status.st_ino;
  void* bytes = mmap(nullptr, physical->size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (bytes == MAP_FAILED) return nullptr;
  physical->bytes = static_cast<std::byte*>(bytes);
  return physical;
}

}  // namespace

void broken_rule(const char* rule) {
  (void)std::fprintf(stderr, "GPU double: broken rule: %s\n", rule);
  std::abort();
}

std::shared_ptr<Physical> Physical::create(int device, std::size_t size) {
  if (size > device_size) return nullptr;
  const int descriptor = memfd_create((std::string(label) + std::to_string(device)).c_str(), MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, static_cast<off_t>(size)) != 0)
    broken_rule("too many allocations");
  return adopt(descriptor);
}

std::shared_ptr<Physical> Physical::from_descriptor(int descriptor) {
  auto physical = adopt(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (physical) physical->imported = true;
  return physical;
}

std::shared_ptr<Physical> Physical::from_name(const Name& name) {
  if (name.check != name.digest()) return nullptr;
  const std::string path = "/proc/" + std::to_string(name.process) + "/fd/" + std::to_string(name.descriptor);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || status.st_ino != name.inode) return nullptr;
  auto physical = adopt(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (physical) physical->imported = flock(physical->descriptor, LOCK_SH) == 0;
  return physical;
}

bool Physical::in_use_elsewhere() const {
  return flock(descriptor, LOCK_EX | LOCK_NB) != 0 || flock(descriptor, LOCK_UN) != 0;
}

Physical::~Physical() {
  if (bytes != nullptr) munmap(bytes, size);
  close(descriptor);
}

Name Physical::name() const {
  Name name{getpid(), descriptor, inode, 0};
  name.check = name.digest();
  return name;
}

int Physical::duplicate() const { return fcntl(descriptor, F_DUPFD_CLOEXEC, 0); }

Address Board::reserve(std::size_t size, std::size_t alignment) {
  for (auto [spare, end] = spare_.equal_range(size); spare != end;) {
    const Address base = (--end)->second;
    if (base % alignment != 0) continue;
    spare_.erase(end);
    return base;
  }
  void* base = mmap(nullptr, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) broken_rule("out of addresses");
  return (reinterpret_cast<Address>(base) + alignment - 1) / alignment * alignment;
}

Range& Board::add(Range range) {
  range.id = ++last_id_;
  if (range.physical->imported) {
    numbers["most_mappings"] = std::max(numbers["most_mappings"], ++numbers["mappings"]);
    ++numbers["mappings_made"];
  }
  return ranges[range.base] = std::move(range);
}

Range* Board::allocate(int device, std::size_t size, Use use, void* context) {
  std::shared_ptr<Physical> physical = Physical::create(device, size);
  return physical ? &add({reserve(size), size, physical, use, context, {device}}) : nullptr;
}

void Board::remove(Range& range) {
  require_unused(range.base, range.size, "device memory was freed or unmapped under a running copy");
  if (range.physical->imported) --numbers["mappings"];
  // cuda.h leaves this undefined, but a program that frees its own memory cannot help it.
  if (range.use == Use::plain && range.physical->in_use_elsewhere()) ++numbers["freed_while_mapped"];
  if (range.use == Use::plain) ++numbers["freed"];
  if (range.use != Use::virtual_memory) unreserve(range.base, range.size);
  ranges.erase(Address{range.base});
}

void Board::unpin(const Pinned& memory) {
  require_unused(memory.base, memory.size, "host memory was unpinned under a running copy");
  numbers["pinned_bytes"] -= static_cast<long>(memory.size);
  pinned.erase(Address{memory.base});
}

bool Board::reaches(int device, Address address, std::size_t size) {
  if (find_in(pinned, address, size) != nullptr) return true;
  for (const Address end = address + size; address < end;) {
    const Range* range = find_in(ranges, address);
    if (range == nullptr || (device >= 0 && !range->readers.contains(device))) return false;
    address = range->base + range->size;
    if (address < end && range->use != Use::virtual_memory) return false;
  }
  return true;
}

std::shared_ptr<Copy> Board::start(std::vector<Piece> pieces) {
  bool staged = false;
  for (const auto& [to, from, size] : pieces) {
    if (overlap(to, size, from, size)) broken_rule("a copy's source and destination overlap");
    staged = staged || find_in(pinned, to) != nullptr || find_in(pinned, from) != nullptr;
  }
  const long count = ++numbers[staged ? "staged_copies" : "device_copies"];
  // A later copy may need fewer polls, so where nothing orders them they land out of order.
  running_.push_back(
      std::make_shared<Copy>(Copy{std::move(pieces), 4 - static_cast<int>(count % 3), fails("landing")}));
  numbers["running_copies"] = static_cast<long>(running_.size());
  numbers["most_running_copies"] = std::max(numbers["most_running_copies"], numbers["running_copies"]);
  return running_.back();
}

void Board::land(Copy& copy) {
  if (copy.landed) return;
  if (!copy.fails && !(copy.kernel && copy.kernel())) {
    // A list is in no order.
    std::for_each(copy.pieces.rbegin(), copy.pieces.rend(),
                  [&](const auto& piece) { move(piece.to, piece.from, piece.size); });
  }
  copy.landed = true;
  running_.erase(std::ranges::find(running_, &copy, &std::shared_ptr<Copy>::get));
  --numbers["running_copies"];
}

void Board::move(Address to, Address from, std::size_t size) {
  while (size > 0) {
    std::size_t piece = size;
    std::byte* out = resolve(to, piece);
    const std::byte* in = resolve(from, piece);
    std::memcpy(out, in, piece);
    to += piece;
    from += piece;
    size -= piece;
  }
}

bool Board::fails(const std::string& call) {
  ++numbers[call];
  if (call != "landing") ++numbers["calls"];
  const auto countdown = numbers.find("fail_" + call);
  if (countdown == numbers.end()) return false;
  return countdown->second < 0 || (countdown->second > 0 && --countdown->second == 0);
}

void Board::require_unused(Address base, std::size_t size, const char* rule) const {
  for (const auto& copy : running_) {
    for (const Piece& piece : copy->pieces) {
      if (overlap(base, size, piece.to, piece.size) || overlap(base, size, piece.from, piece.size))
        broken_rule(rule);
    }
  }
}

std::byte* Board::resolve(Address address, std::size_t& size) {
  if (const Range* range = find_in(ranges, address)) {
    size = std::min(size, range->base + range->size - address);
    return range->physical->bytes + (address - range->base);
  }
  if (const Pinned* memory = find_in(pinned, address)) return memory->bytes + (address - memory->base);
  return reinterpret_cast<std::byte*>(address);
}

Board& board() {
  static auto* instance = new Board;
  return *instance;
}

DOUBLE_EXPORT long gpu_double_get(const char* name) {
  const std::lock_guard lock(board().mutex);
  return board().numbers[name];
}

DOUBLE_EXPORT void gpu_double_set(const char* name, long value) {
  const std::lock_guard lock(board().mutex);
  board().numbers[name] = value;
}

/// For the double of a NIC: where the processor finds device memory. Null unless it is all in one mapping.
DOUBLE_EXPORT void* gpu_double_dma(const void* address, std::size_t size) {
  const std::lock_guard lock(board().mutex);
  const Range* range = find_in(board().ranges, reinterpret_cast<Address>(address), size);
  return range == nullptr ? nullptr
                          : range->physical->bytes + (reinterpret_cast<Address>(address) - range->base);
}

}  // namespace gpu_double
