// What the doubles of libcuda.so.1 and libhsa-runtime64.so.1 share: two GPUs' memory and their copy engines.
//
// Device addresses fault on any access by the processor. The bytes are in a memfd that is mapped elsewhere,
// which is also how other processes reach them. What a real driver refuses is refused with its error, and
// what it leaves undefined ends the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#define DOUBLE_EXPORT extern "C" __attribute__((visibility("default")))

namespace gpu_double {

using Address = std::uintptr_t;
constexpr int device_count = 2;
constexpr std::size_t page = 4096;

[[noreturn]] void broken_rule(const char* rule);

/// How another process finds a Physical. It fits either vendor's handle.
struct Name {
  std::int32_t process;
  std::int32_t descriptor;
  std::uint64_t inode;
  std::uint32_t check;  ///< A damaged name is refused before anything is looked up.

  [[nodiscard]] std::uint32_t digest() const { return process * 0x9E3779B1U ^ descriptor * 0x85EBCA6BU; }
};

struct Physical {
  /// These return null if the device is full, or there is no such memory.
  static std::shared_ptr<Physical> create(int device, std::size_t size);
  static std::shared_ptr<Physical> from_descriptor(int descriptor);
  static std::shared_ptr<Physical> from_name(const Name& name);
  ~Physical();

  [[nodiscard]] Name name() const;
  [[nodiscard]] int duplicate() const;
  /// Whether another process has it by its name.
  [[nodiscard]] bool in_use_elsewhere() const;

  int descriptor = -1;
  int device = 0;
  std::size_t size = 0;
  std::byte* bytes = nullptr;
  std::uint64_t inode = 0;
  unsigned handle_types = 0;  ///< Of virtual memory.
  bool imported = false;
};

enum class Use { plain, managed, pool, virtual_memory, imported };

struct Range {
  Address base = 0;
  std::size_t size = 0;
  std::shared_ptr<Physical> physical;
  Use use = Use::plain;
  void* context = nullptr;
  std::set<int> readers;  ///< The devices that reach it.
  std::uint64_t id = 0;
  int opens = 1;
  bool synchronous = false;
};

struct Pinned {
  Address base = 0;  ///< As the devices see it.
  std::size_t size = 0;
  std::byte* bytes = nullptr;
  void* context = nullptr;
  bool mapped = true;  ///< Kernels reach it.
};

struct Piece {
  Address to = 0;
  Address from = 0;
  std::size_t size = 0;
};

/// It reads its sources and writes its destinations only when it lands.
struct Copy {
  std::vector<Piece> pieces;
  int polls = 0;  ///< How many more times it is asked about before it lands.
  bool fails = false;
  bool landed = false;
  std::function<bool()> kernel;  ///< Runs as it lands. True if that has moved the pieces.
  std::function<bool()> blocked;
};

template <typename Item>
Item* find_in(std::map<Address, Item>& items, Address address, std::size_t size = 1) {
  auto after = items.upper_bound(address);
  if (after == items.begin()) return nullptr;
  Item& item = (--after)->second;
  return address - item.base < item.size && size <= item.size - (address - item.base) ? &item : nullptr;
}

class Board {
 public:
  /// Like the real drivers, it hands out a freed address again at once.
  Address reserve(std::size_t size, std::size_t alignment = page);
  void unreserve(Address base, std::size_t size) { spare_.emplace(size, base); }

  Range& add(Range range);
  /// Null if the device is full.
  Range* allocate(int device, std::size_t size, Use use, void* context);
  void remove(Range& range);
  void unpin(const Pinned& memory);

  /// Whether every byte is in memory that the device reaches.
  bool reaches(int device, Address address, std::size_t size);
  std::shared_ptr<Copy> start(std::vector<Piece> pieces);
  void land(Copy& copy);
  /// Any address that is not a device's or pinned is taken as the processor's.
  void move(Address to, Address from, std::size_t size);

  /// Counts a call, and says whether the test wants it to fail.
  bool fails(const std::string& call);
  [[nodiscard]] bool peers(int a, int b) { return a == b || numbers["peer_access"] != 0; }

  std::recursive_mutex mutex;
  std::map<Address, Range> ranges;
  std::map<Address, Pinned> pinned;
  /// Switches and counters; tests/memory/gpu/support.hpp lists them.
  std::map<std::string, long> numbers{
      {"peer_access", 1}, {"dmabuf", 1}, {"batch", 1}, {"jit", 1}, {"imex", 1}};

 private:
  void require_unused(Address base, std::size_t size, const char* rule) const;
  std::byte* resolve(Address address, std::size_t& size);

  std::multimap<std::size_t, Address> spare_;
  std::list<std::shared_ptr<Copy>> running_;
  std::uint64_t last_id_ = 0;
};

Board& board();

DOUBLE_EXPORT long gpu_double_get(const char* name);

}  // namespace gpu_double
