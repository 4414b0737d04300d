// Shared by the tests that run over the strict provider.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "transport/ofi/strict/strict.hpp"

/// Sets a field of the provider's state, as in `STRICT(nic_count = 2)`.
#define STRICT(assignment) strict::with_state([&](strict::State& state) { state.assignment; })

namespace sennit::test {

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// A profile's name as GoogleTest accepts it.
inline std::string identifier(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

/// Gives each test a fresh provider, and fails it for every rule that was broken and everything left open.
class StrictReferee : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo&) override { strict::snapshot(); }

  void OnTestEnd(const testing::TestInfo&) override {
    strict::with_state([](strict::State& state) {
      for (const std::string& rule : state.violations)
        ADD_FAILURE() << "the NIC's rules were broken: " << rule;
      EXPECT_EQ(state.live_objects, objects_) << "objects of the NIC's provider were left open";
      state = {.live_objects = objects_ = state.live_objects, .live_regions = state.live_regions};
    });
  }

  static inline std::size_t objects_ = 0;
};

inline const bool refereed = (testing::UnitTest::GetInstance()->listeners().Append(new StrictReferee), true);

}  // namespace sennit::test
