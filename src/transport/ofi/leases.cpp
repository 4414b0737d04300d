#include "transport/ofi/leases.hpp"

namespace sennit::transport::ofi {
namespace {

constexpr std::size_t most_seen = 4096;
constexpr std::chrono::seconds ask_again_after{30};

}  // namespace

const std::shared_ptr<Window>& Leases::window(std::uint64_t key) {
  // A program may well register the key that it has just failed with.
  const auto stale = [](const Window& window) {
    return window.state == Window::State::refused &&
           (window.lease.rights == 0 || os::now() >= window.ask_again);
  };
  const auto known = windows_.find(key);
  if (known != windows_.end() && !stale(*known->second)) return known->second;
  if (windows_.size() >= next_sweep_) {
    // The peer recalls only what it has lent.
    std::erase_if(windows_, [](const auto& entry) { return entry.second->state == Window::State::refused; });
    next_sweep_ = 2 * windows_.size() + 1024;
  }
  auto window = std::make_shared<Window>();
  window->lease.key = key;
  messenger_.notify(notice::ask_lease, bytes_of(key));
  return windows_.insert_or_assign(key, std::move(window)).first->second;
}

const Window* Leases::find(std::uint64_t key) const {
  const auto known = windows_.find(key);
  return known == windows_.end() ? nullptr : known->second.get();
}

bool Leases::seen_before(std::uint64_t key) {
  if (windows_.contains(key) || seen_.contains(key)) return true;
  if (seen_.size() >= most_seen) seen_.clear();
  seen_.insert(key);
  return false;
}

void Leases::on_lease(const Lease& lease) {
  const auto known = windows_.find(lease.key);
  if (known == windows_.end() || known->second->state != Window::State::asked) return;
  *known->second = {lease.way_count > 0 ? Window::State::open : Window::State::refused, lease,
                    os::now() + ask_again_after};
}

void Leases::end(std::uint64_t key) {
  seen_.erase(key);
  const auto known = windows_.find(key);
  // The answer to an open question comes after whatever this is about.
  if (known == windows_.end() || known->second->state == Window::State::asked) return;
  known->second->state = Window::State::ended;
  windows_.erase(known);
}

void Leases::end(const Window& window) {
  if (window.state == Window::State::open) end(window.lease.key);
}

void Leases::end_all() {
  for (const auto& [key, window] : windows_) {
    if (window->state == Window::State::open) seen_.insert(key);
  }
  std::erase_if(windows_, [](const auto& entry) {
    Window::State& state = entry.second->state;
    if (state == Window::State::open) state = Window::State::ended;
    return state == Window::State::ended;
  });
}

}  // namespace sennit::transport::ofi
