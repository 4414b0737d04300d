#pragma once

#include <cstdint>
#include <vector>

namespace sennit::engine {

class Peer;

/// What a receive asks for. Equal patterns match exactly the same messages.
struct Pattern {
  const Peer* source = nullptr;  ///< Null for any.
  std::uint64_t tag = 0;         ///< With the ignored bits cleared.
  std::uint64_t ignore = 0;

  [[nodiscard]] bool matches(const Peer* from, std::uint64_t message_tag) const {
    return (message_tag & ~ignore) == tag && (source == from || source == nullptr);
  }
  bool operator==(const Pattern&) const = default;
};

/// The patterns that ignore the same bits and agree on whether they name a source. Of each shape, exactly
/// one pattern matches a message, so a lookup for each shape in use replaces a search.
struct Shape {
  std::uint64_t ignore = 0;
  bool directed = false;

  static Shape of(const Pattern& pattern) { return {pattern.ignore, pattern.source != nullptr}; }
  [[nodiscard]] Pattern pattern(const Peer* from, std::uint64_t tag) const {
    return {directed ? from : nullptr, tag & ~ignore, ignore};
  }
  bool operator==(const Shape&) const = default;
};

/// A hash table from a pattern to a queue of items. It owns no item.
class Index {
 public:
  /// An item's place in one queue, which is a circle.
  struct Hook {
    Hook* next = nullptr;  ///< Null while it is in none.
    Hook* previous = nullptr;
    void* item = nullptr;
  };

  void push_back(const Pattern& pattern, Hook& hook, void* item);
  void remove(const Pattern& pattern, Hook& hook);
  /// The oldest item under the pattern, or null.
  [[nodiscard]] void* front(const Pattern& pattern) const;

 private:
  struct Entry {
    Pattern pattern;
    Hook* first = nullptr;  ///< Null in a free entry.
  };

  [[nodiscard]] std::size_t home(const Pattern& pattern) const;
  /// The entry that has the pattern, or the free one where it belongs.
  [[nodiscard]] std::size_t place(const Pattern& pattern) const;
  void grow();

  std::vector<Entry> entries_;
  std::size_t used_ = 0;
};

}  // namespace sennit::engine
