#include "transport/tcp/placement.hpp"

#include <gtest/gtest.h>

#include <memory>

namespace sennit::transport::tcp {
namespace {

constexpr std::uintptr_t a_page = 0x7f0000000000;
/// Where aligned_alloc, malloc and NumPy, Python's bytes, and PyTorch put a large buffer.
constexpr std::array<std::uintptr_t, 4> usual_starts{0, 16, 48, 64};

std::size_t start_of_payload(std::size_t before, std::uintptr_t source) {
  return before + fillers_before_payload(before, source) * sizeof(wire::Header);
}

TEST(Placement, ACopyCrawlsOnlyToJustBehindItsSourceInAnyPage) {
  EXPECT_TRUE(string_copy_crawls(a_page + 16, 0));
  EXPECT_TRUE(string_copy_crawls(0, a_page - 1));
  EXPECT_FALSE(string_copy_crawls(a_page, 0));
  EXPECT_FALSE(string_copy_crawls(0, a_page + 16));
  EXPECT_FALSE(string_copy_crawls(a_page + 64, 0));
}

TEST(Placement, AFewFillersKeepEverySourceFromCrawlingIntoTheKernel) {
  for (const std::size_t before : {8, 32, 40, 45, 4096, 4100, 61000}) {
    for (std::uintptr_t source = a_page; source < a_page + 4096; ++source) {
      const std::size_t start = start_of_payload(before, source);
      ASSERT_FALSE(string_copy_crawls(start, source)) << before << ' ' << source;
      ASSERT_LE(start - before, 192U) << before << ' ' << source;
    }
  }
}

TEST(Placement, APayloadDoesNotCrawlOutOfTheKernelIntoAUsualBuffer) {
  for (std::size_t before = 8; before <= 64; before += 8) {
    for (const std::uintptr_t source : usual_starts) {
      for (const std::uintptr_t sink : usual_starts) {
        EXPECT_FALSE(string_copy_crawls(a_page + sink, start_of_payload(before, a_page + source)))
            << before << ' ' << source << ' ' << sink;
      }
    }
  }
}

TEST(Placement, OurBuffersStartInMidPage) {
  const auto buffer = std::make_unique_for_overwrite<StreamBuffer>();
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer->bytes.data()) % 4096, 2048U);
}

}  // namespace
}  // namespace sennit::transport::tcp
