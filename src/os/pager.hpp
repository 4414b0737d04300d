#pragma once

#include "os/descriptor.hpp"

namespace sennit::os {

/// Lets the processes of this host wake a thread, at the cost of one descriptor for all of them. A page has
/// no content, and one from another network namespace is lost.
class Pager {
 public:
  enum class Number : std::uint64_t { none = 0 };

  /// If the system refuses, its number is none and it does nothing.
  Pager();

  [[nodiscard]] Number number() const { return number_; }
  /// Readable once it has been paged, until clear().
  [[nodiscard]] int descriptor() const { return socket_.get(); }
  void clear() const;
  void page(Number other) const;

 private:
  Descriptor socket_;
  Number number_ = Number::none;
};

}  // namespace sennit::os
