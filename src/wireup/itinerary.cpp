#include "wireup/itinerary.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace sennit::wireup {
namespace {

using namespace std::chrono_literals;

constexpr auto head_start = 20ms;
constexpr std::chrono::nanoseconds shortest_pause = 50ms;
constexpr std::chrono::nanoseconds longest_pause = 500ms;
/// An endpoint that meets many peers at once may be out of descriptors for only a moment.
constexpr auto patience_when_full = 500ms;

}  // namespace

Itinerary::Itinerary(bool keyed, os::Time start)
    : places_{{.due = os::never}}, keyed_(keyed), start_(start) {}

void Itinerary::set_addresses(std::span<const Ip> ips, std::uint16_t port) {
  places_.remove_if([&](const Place& place) {
    return place.address && !place.open && std::ranges::count(ips, place.address->ip) == 0;
  });
  for (const Ip& ip : ips) {
    const std::optional address = SocketAddress{ip, port};
    if (std::ranges::count(places_, address, &Place::address) == 0) places_.push_back({address});
  }
}

bool Itinerary::is_on_this_host() const { return places_.front().open || places_.front().due != os::never; }

os::Time Itinerary::turn_of(const Place& place) const {
  if (!place.address) return place.due;
  // Another host has said that the endpoint is gone, so a route to a further address would not help.
  const bool gone = !keyed_ && refused_there_ && place.unrouted;
  return gone || is_on_this_host() || settled_ != nullptr ? os::never : std::max(place.due, head_start_ends_);
}

Itinerary::Place* Itinerary::open_next(os::Time now) {
  Place* next = nullptr;
  for (Place& place : places_) {
    if (turn_of(place) <= now && (next == nullptr || place.due < next->due)) next = &place;
  }
  if (next == nullptr) return nullptr;
  next->open = true;
  next->due = os::never;
  head_start_ends_ = now + head_start;
  return next;
}

os::Time Itinerary::next_time() const {
  os::Time next = os::never;
  for (const Place& place : places_) next = std::min(next, turn_of(place));
  return next;
}

void Itinerary::withdraw(Place& place) {
  place.open = false;
  place.due = {};
  head_start_ends_ = {};
  if (settled_ == &place) settled_ = nullptr;
}

void Itinerary::fail(Place& place, Setback setback, const Error& error, os::Time now) {
  withdraw(place);
  place.outcome = error.what();
  place.unrouted = setback == Setback::unrouted;
  if (const Errc code = error.code();
      code == Errc::version || code == Errc::denied || code == Errc::exhausted)
    code_ = code;
  refused_there_ |= setback == Setback::refused_there;
  const bool refused = setback == Setback::refused_here || setback == Setback::refused_there;
  const bool retries = setback != Setback::hopeless && (keyed_ || !refused);
  place.due = retries ? now + std::clamp((now - start_) / 8, shortest_pause, longest_pause) : os::never;
  if (setback != Setback::full) return;
  full_since_ = std::min(full_since_, now);
  if (now - full_since_ < patience_when_full) return;
  for (Place& other : places_) other.due = os::never;
}

bool Itinerary::exhausted() const {
  return (has_addresses() || !keyed_) && next_time() == os::never &&
         std::ranges::none_of(places_, &Place::open);
}

std::string Itinerary::outcomes() const {
  std::vector<std::string> parts;
  for (const Place& place : places_) {
    if (place.outcome.empty()) continue;
    parts.push_back(
        fmt::format("{} ({})", place.address ? place.address->text() : "this host", place.outcome));
  }
  return join(parts, ", ");
}

}  // namespace sennit::wireup
