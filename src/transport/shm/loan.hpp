// Payload of a middling size that the reader copies straight from the writer's buffer, in place of the ring.
//
//   writer                              reader
//   open     -- frame `lent` -->        copies by cross-memory attach
//            <-- taken or refused --    unless the writer has ended the loan first
//
// The writer never depends on the reader: after any end but `taken`, the same bytes go through the ring. So a
// lent message is still eager.
#pragma once

#include "os/clock.hpp"
#include "transport/shm/attach.hpp"
#include "transport/shm/chooser.hpp"

namespace sennit::transport::shm {

/// The body of the frame `lent`.
struct Loan {
  std::uint64_t number;
  std::uint64_t address;
  std::uint64_t size;
};

/// The sizes that may be lent, in classes from 1. Smaller ones are not worth a system call.
constexpr unsigned loan_classes = 4;
constexpr unsigned loan_class(std::size_t size) {
  return size > 128 * KiB ? 0 : std::bit_width(size / (12 * KiB));
}
static_assert(loan_class(128 * KiB) == loan_classes);

/// Joins the class in the flags of a payload's first frame.
constexpr std::uint8_t streamed_flag = 8;

/// The bit in Control::loans_wanted that asks for a way. Class 0 stands for a burst of long messages.
constexpr std::uint32_t wish_for(Way way, unsigned size_class) {
  return way == Way::ring ? 0 : 1U << (size_class + (way == Way::streamed ? 8 : 0));
}
constexpr Way way_in(std::uint32_t wishes, unsigned size_class) {
  if ((wishes & wish_for(Way::attach, size_class)) != 0) return Way::attach;
  return (wishes & wish_for(Way::streamed, size_class)) != 0 ? Way::streamed : Way::ring;
}

/// The writer's side. It has one loan at a time.
class Lender {
 public:
  explicit Lender(Control& outbound) : control_(outbound) {}

  [[nodiscard]] Way wanted(unsigned size_class) const {
    return way_in(control_.loans_wanted.load(std::memory_order_relaxed), size_class);
  }
  Loan open(const iovec& bytes, os::Time now);
  [[nodiscard]] bool is_open() const { return deadline_ != os::never; }

  enum class Outcome { waiting, taken, returned };
  /// For an open loan. Any answer but `waiting` closes it.
  Outcome check(os::Time now);
  /// If the reader has not taken the bytes by now, it never will.
  void end();

 private:
  Control& control_;
  std::uint64_t number_ = 0;
  os::Time deadline_ = os::never;
};

/// The reader's side. True if `into`, which may be written in any case, now holds the lent bytes.
bool take_loan(Control& inbound, Attach& attach, const Loan& loan, memory::Segments into);

}  // namespace sennit::transport::shm
