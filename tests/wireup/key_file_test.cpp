// The key file of docs/wire.md. tests/failure has the listeners and dialers, which need several hosts.
#include "wireup/key_file.hpp"

#include <gtest/gtest.h>

#include "base/error.hpp"

namespace sennit::wireup {
namespace {

constexpr std::string_view digits = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

Errc error_of(std::string_view head, std::string_view key) {
  try {
    parse_key(fmt::format("{} {}", head, key), "key");
  } catch (const Error& error) {
    return error.code();
  }
  return Errc::ok;
}

TEST(KeyFile, HasItsPinnedForm) {
  const auto key = parse_key(fmt::format("sennit-key 1 {}\n", digits), "key");
  ASSERT_EQ(key.size(), digits.size() / 2);
  for (std::size_t i = 0; i < key.size(); ++i) EXPECT_EQ(std::to_integer<std::size_t>(key[i]), i);
}

TEST(KeyFile, OfAnotherVersionOrLengthIsRefused) {
  EXPECT_EQ(error_of("sennit-key 2", digits), Errc::version);
  EXPECT_EQ(error_of("sennit-key 1", digits.substr(2)), Errc::invalid_argument);
}

}  // namespace
}  // namespace sennit::wireup
