#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <memory>

#include "memory/gpu/processes.hpp"
#include "memory/gpu/support.hpp"

extern "C" [[gnu::weak]] int __lsan_do_recoverable_leak_check();

namespace sennit::test::gpu {

/// Children end without the sanitizer's own check, which would take longer than most cases do.
inline void expect_no_leaks() {
  EXPECT_TRUE(__lsan_do_recoverable_leak_check == nullptr || __lsan_do_recoverable_leak_check() == 0);
}

/// How many devices a vendor has here. A child finds out, so this process can still fork.
inline int device_count(Kind vendor) {
  if (!real()) return 2;
  static std::map<Kind, int> counts;
  if (!counts.contains(vendor))
    counts[vendor] = run_children(1, 120, [&](const Partner&) { return 64 + start(vendor); }) - 64;
  return counts[vendor];
}

inline bool built_with(Kind vendor) { return std::ranges::count(vendors(), vendor) > 0; }

/// Runs a case in children that have started those vendors' drivers. Their failures are the case's.
inline void in_children(int count, const std::vector<Kind>& needed,
                        const std::function<void(const Partner&)>& body) {
  for (const Kind vendor : needed) {
    if (!built_with(vendor) || device_count(vendor) < 1) GTEST_SKIP() << "no " << name(vendor) << " device";
  }
  if (testing::Test::HasFailure()) return;  // The children would inherit it.
  // Most cases earn a warning about staging, and so many would bury a failure.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> errors(std::tmpfile(), std::fclose);
  ASSERT_TRUE(errors) << "cannot make a temporary file";
  const char* seconds = std::getenv("SENNIT_TEST_SECONDS");
  const int status =
      run_children(count, seconds != nullptr ? std::stoul(seconds) : 120, [&](const Partner& partner) {
        dup2(fileno(errors.get()), STDERR_FILENO);
        for (const Kind vendor : needed) start(vendor);
        body(partner);
        return testing::Test::HasFailure() ? 1 : 0;
      });
  ASSERT_EQ(status, 0) << "a child failed; above 128, by a signal. On standard error:\n"
                       << testing::internal::ReadEntireFile(errors.get());
}

inline void alone(Kind vendor, const std::function<void()>& body) {
  in_children(1, {vendor}, [&](const Partner&) { body(); });
}

/// Runs each of its cases for each vendor.
class EachVendor : public testing::TestWithParam<Kind> {
 public:
  static std::string label(const testing::TestParamInfo<Kind>& info) { return std::string(name(info.param)); }

 protected:
  const Kind vendor = GetParam();
};

inline testing::AssertionResult mentions(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << text << "' does not mention '" << part << "'";
}

}  // namespace sennit::test::gpu

/// For a case that turns a switch of the double or reads its counters.
#define NEEDS_THE_DOUBLE() \
  if (sennit::test::gpu::real()) GTEST_SKIP() << "needs the double"
