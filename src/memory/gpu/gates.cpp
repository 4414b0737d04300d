#include "memory/gpu/gates.hpp"

#include <algorithm>

namespace sennit::memory {

bool GateSet::open(Failure& failure) noexcept {
  for (; !gates_.empty(); gates_.pop_back()) {
    if (gates_.back()->mark) return false;
    if (!failure && gates_.back()->failure) failure = gates_.back()->failure;
  }
  return true;
}

void Gates::add(Bytes memory, std::unique_ptr<StreamMark> mark) {
  shut_.push_back(std::make_shared<Gate>(Gate{memory, std::move(mark), {}}));
}

// By the segments' hull, so that a long list is not compared with every gate block by block.
void Gates::join(Segments segments, GateSet& set) const {
  if (shut_.empty()) return;
  std::uintptr_t low = UINTPTR_MAX;
  std::uintptr_t high = 0;
  for (const iovec& segment : segments) {
    if (segment.iov_len == 0) continue;
    low = std::min(low, reinterpret_cast<std::uintptr_t>(segment.iov_base));
    high = std::max(high, reinterpret_cast<std::uintptr_t>(segment.iov_base) + segment.iov_len);
  }
  for (const std::shared_ptr<Gate>& gate : shut_) {
    const auto start = reinterpret_cast<std::uintptr_t>(gate->memory.data());
    if (start < high && low < start + gate->memory.size()) set.gates_.push_back(gate);
  }
}

// A poll ends at the first that is still shut, which goes to the back, since streams run in no order.
bool Gates::progress() noexcept {
  const bool any = !shut_.empty();
  for (; !shut_.empty(); shut_.pop_front()) {
    Gate& gate = *shut_.front();
    try {
      if (!gate.mark->passed()) {
        shut_.splice(shut_.end(), shut_, shut_.begin());
        break;
      }
    } catch (const std::exception&) {
      note(gate.failure);
    }
    gate.mark.reset();
  }
  return any;
}

}  // namespace sennit::memory
