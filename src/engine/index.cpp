#include "engine/index.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace sennit::engine {

std::size_t Index::home(const Pattern& pattern) const {
  constexpr std::uint64_t golden = 0x9e3779b97f4a7c15;
  const std::uint64_t rest = (reinterpret_cast<std::uintptr_t>(pattern.source) ^ pattern.ignore) * golden;
  return (pattern.tag + std::rotl(rest, 32)) * golden >> (64 - std::countr_zero(entries_.size()));
}

std::size_t Index::place(const Pattern& pattern) const {
  std::size_t at = home(pattern);
  while (entries_[at].first != nullptr && entries_[at].pattern != pattern)
    at = (at + 1) & (entries_.size() - 1);
  return at;
}

void Index::grow() {
  const auto old =
      std::exchange(entries_, std::vector<Entry>(std::max<std::size_t>(64, 2 * entries_.size())));
  for (const Entry& entry : old) {
    if (entry.first != nullptr) entries_[place(entry.pattern)] = entry;
  }
}

void Index::push_back(const Pattern& pattern, Hook& hook, void* item) {
  if (2 * used_ >= entries_.size()) grow();
  Entry& entry = entries_[place(pattern)];
  if (entry.first == nullptr) {
    hook = {&hook, &hook, item};
    entry = {pattern, &hook};
    ++used_;
    return;
  }
  hook = {entry.first, entry.first->previous, item};
  hook.previous->next = hook.next->previous = &hook;
}

void Index::remove(const Pattern& pattern, Hook& hook) {
  std::size_t hole = place(pattern);
  Hook* next = std::exchange(hook.next, nullptr);
  if (next != &hook) {
    hook.previous->next = next;
    next->previous = hook.previous;
    if (entries_[hole].first == &hook) entries_[hole].first = next;
    return;
  }
  // Entries that were pushed past the hole move back, so that no search ends early.
  const std::size_t mask = entries_.size() - 1;
  for (std::size_t at = (hole + 1) & mask; entries_[at].first != nullptr; at = (at + 1) & mask) {
    if (((at - home(entries_[at].pattern)) & mask) < ((at - hole) & mask)) continue;
    entries_[hole] = entries_[at];
    hole = at;
  }
  entries_[hole].first = nullptr;
  --used_;
}

void* Index::front(const Pattern& pattern) const {
  if (used_ == 0) return nullptr;
  const Hook* first = entries_[place(pattern)].first;
  return first == nullptr ? nullptr : first->item;
}

}  // namespace sennit::engine
