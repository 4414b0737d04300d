#include "os/resolver.hpp"

#include "os/socket.hpp"
#include "os/thread.hpp"

namespace sennit::os {

const Resolver::Answer* Resolver::Lookup::answer() const {
  const std::lock_guard lock(mutex_);
  return answer_ ? &*answer_ : nullptr;
}

void Resolver::Lookup::run(const std::string& name) noexcept {
  Answer answer;
  try {
    answer.ips = resolve(name);
  } catch (...) {
    answer.failure = current_error();
  }
  const std::lock_guard lock(mutex_);
  answer_ = std::move(answer);
  if (signal_ != nullptr) signal_->raise();
}

void Resolver::Lookup::abandon() {
  const std::lock_guard lock(mutex_);
  signal_ = nullptr;
}

Resolver::~Resolver() {
  for (const auto& [name, lookup] : running_) lookup->abandon();
}

std::shared_ptr<const Resolver::Lookup> Resolver::look_up(const std::string& name) {
  constexpr std::size_t most_threads = 32;
  std::erase_if(running_, [](const auto& entry) { return entry.second->answer() != nullptr; });
  if (const auto found = running_.find(name); found != running_.end()) return found->second;
  if (running_.size() >= most_threads) return nullptr;
  const auto entry = running_.emplace(name, std::make_shared<Lookup>(signal_)).first;
  try {
    Thread().start("sennit-names", [name, lookup = entry->second] { lookup->run(name); });
  } catch (...) {
    running_.erase(entry);
    throw;
  }
  return entry->second;
}

}  // namespace sennit::os
