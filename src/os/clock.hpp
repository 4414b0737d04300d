#pragma once

#include <chrono>

namespace sennit::os {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

constexpr Time never = Time::max();

inline Time now() { return Clock::now(); }

}  // namespace sennit::os
