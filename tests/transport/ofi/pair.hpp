// The ofi link over the strict provider, with no engine.
#pragma once

#include "transport/contract/site.hpp"
#include "transport/ofi/ofi_link.hpp"
#include "transport/ofi/support.hpp"

namespace sennit::test {

using transport::PullId;

inline Rig rig(const std::string& profile) {
  return {.name = identifier(profile),
          .make = transport::make_ofi_link,
          .pulls = profile != "efa-direct-plain",
          .rail = "strict-" + profile,
          .one_sided = profile != "efa-direct-plain"};
}

/// Two connected sites.
struct Pair {
  explicit Pair(const Rig& rig, const Settings& settings = {}) : here(rig, settings), there(rig, settings) {}

  /// Has the far end pull from the near one. False if either refuses or the pull fails.
  bool pull(const std::vector<iovec>& source, const memory::Buffer& sink,
            const memory::Placement* placement = nullptr) {
    const Exposed exposed(near, source, placement);
    if (!exposed || !far.channel->pull(PullId{1}, exposed.ticket, sink)) return false;
    const bool succeeded = far.outcome(PullId{1});
    round_trip();  // As the engine does, the source withdraws once it has heard from the sink.
    return succeeded;
  }

  bool pull(std::size_t size) {
    std::string source = noise(size, size);
    const Sink sink(size);
    const bool succeeded = pull({{source.data(), size}}, sink.buffer());
    EXPECT_TRUE(!succeeded || sink.bytes == source);
    return succeeded;
  }

  void round_trip() {
    for (const auto& [from, to] : {std::pair(&far, &near), std::pair(&near, &far)}) {
      to->frames.clear();
      from->send("ping");
      until([to = to] { return !to->frames.empty(); }, "a frame");
    }
  }

  Site here;
  Site there;
  Ends ends = connect(here, there);
  End& near = ends.near;
  End& far = ends.far;
};

}  // namespace sennit::test
