#include "transport/shm/loan.hpp"

namespace sennit::transport::shm {
namespace {

/// A reader that takes longer is not polling, and the ring would let the writer get on.
constexpr std::chrono::microseconds longest_loan{200};

enum class LoanState : std::uint8_t { open, taken, returned };

std::uint64_t word_of(std::uint64_t number, LoanState state) {
  return number << 2 | static_cast<unsigned>(state);
}

bool close_loan(Control& control, std::uint64_t number, LoanState state) {
  std::uint64_t open = word_of(number, LoanState::open);
  return control.loan.compare_exchange_strong(open, word_of(number, state));
}

}  // namespace

Loan Lender::open(const iovec& bytes, os::Time now) {
  control_.loan.store(word_of(++number_, LoanState::open), std::memory_order_relaxed);
  deadline_ = now + longest_loan;
  return {number_, reinterpret_cast<std::uintptr_t>(bytes.iov_base), bytes.iov_len};
}

Lender::Outcome Lender::check(os::Time now) {
  if (now >= deadline_) end();
  const std::uint64_t word = control_.loan.load(std::memory_order_acquire);
  if (word == word_of(number_, LoanState::open) && now < deadline_) return Outcome::waiting;
  deadline_ = os::never;
  return word == word_of(number_, LoanState::taken) ? Outcome::taken : Outcome::returned;
}

void Lender::end() {
  if (is_open()) close_loan(control_, number_, LoanState::returned);
}

bool take_loan(Control& inbound, Attach& attach, const Loan& loan, memory::Segments into) {
  const bool copied = into.size() == 1 && into[0].iov_len == loan.size &&
                      inbound.loan.load() == word_of(loan.number, LoanState::open) &&
                      attach.read_now(into[0], loan.address);
  // Last, since a writer that has ended the loan may have changed the bytes that were copied.
  return close_loan(inbound, loan.number, copied ? LoanState::taken : LoanState::returned) && copied;
}

}  // namespace sennit::transport::shm
