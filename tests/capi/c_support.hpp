// Two endpoints of one process, reached through sennit.h and the shared library.
#pragma once

#include <gtest/gtest.h>
#include <sennit/sennit.h>

#include <array>
#include <chrono>
#include <random>
#include <string>

#define ASSERT_OK(call) ASSERT_EQ(call, SENNIT_OK) << sennit_last_error()
#define EXPECT_OK(call) EXPECT_EQ(call, SENNIT_OK) << sennit_last_error()

namespace sennit::test {

constexpr sennit_timeout moment = 5'000'000;
constexpr sennit_timeout patience = 20'000'000'000;
/// In one frame, in a frame with payload, and offered.
constexpr std::array<std::size_t, 3> message_sizes{8, 12'000, 3 << 20};

struct Request : sennit_request {
  explicit Request(std::uint32_t with_flags = 0) : sennit_request(SENNIT_REQUEST_INIT) { flags = with_flags; }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() { sennit_release(this); }

  sennit_status wait() { return sennit_wait(this, patience); }
  [[nodiscard]] std::string text() const { return {static_cast<const char*>(data), size}; }
};

inline std::string noise(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  // A period that no block size divides, so that bytes from the wrong place differ.
  std::string bytes(4099, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  while (bytes.size() < size) bytes += bytes;
  bytes.resize(size);
  return bytes;
}

inline bool error_says(std::string_view words) {
  return std::string_view(sennit_last_error()).find(words) != std::string_view::npos;
}

/// Its parameter is the link.
class CPair : public testing::TestWithParam<const char*> {
 protected:
  static sennit_endpoint* open(const char* name, std::uint64_t flags = 0, std::uint64_t features = 0,
                               const char* force = nullptr) {
    const std::array<const char*, 7> settings{
        "links", GetParam(), "close_timeout", "2 s", force == nullptr ? nullptr : "force", force};
    const sennit_options options{.struct_size = sizeof options,
                                 .flags = flags,
                                 .name = name,
                                 .features = features,
                                 .settings = settings.data()};
    sennit_endpoint* endpoint = nullptr;
    EXPECT_OK(sennit_open(&options, &endpoint));
    return endpoint;
  }

  /// The caller holds the peer.
  static sennit_peer* connect(sennit_endpoint* from, sennit_endpoint* to) {
    Request request;
    EXPECT_OK(sennit_connect(from, sennit_address(to), patience, &request));
    EXPECT_OK(request.wait());
    sennit_peer_hold(from, request.peer);
    return request.peer;
  }

  static bool on_shm() { return GetParam() == std::string_view("shm"); }

  ~CPair() override {
    sennit_peer_release(near, peer);
    sennit_endpoint_free(near);
    sennit_endpoint_free(far);
  }

  template <typename Condition>
  bool soon(Condition&& holds) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(patience);
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      sennit_progress(near);
      sennit_progress(far);
    }
    return true;
  }

  void inject(std::string_view bytes, std::uint64_t tag = 0) {
    ASSERT_OK(sennit_inject(near, peer, bytes.data(), bytes.size(), tag));
  }

  /// Returns once the far end has had all that was posted before.
  void arrive() {
    inject("", 99);
    receive(99);
  }

  std::string receive(std::uint64_t tag = 0) {
    Request request;
    EXPECT_OK(sennit_recv_any_size(far, nullptr, tag, 0, &request));
    return request.wait() == SENNIT_OK ? request.text() : sennit_last_error();
  }

  /// Of the far end, which must have had all that was posted.
  bool holds_messages() {
    Request request(SENNIT_LAZY);
    EXPECT_OK(sennit_recv_any_size(far, nullptr, 0, SENNIT_ANY_TAG, &request));
    return sennit_test(&request) != SENNIT_PENDING;
  }

  sennit_endpoint* near = open("near", 0, 5);
  sennit_endpoint* far = open("far", 0, 6);
  sennit_peer* peer = connect(near, far);
};

#define ON_EACH_LINK(Suite)                                             \
  INSTANTIATE_TEST_SUITE_P(Links, Suite, testing::Values("shm", "tcp"), \
                           [](const auto& link) { return std::string(link.param); })

}  // namespace sennit::test
