// Copies straight from a peer's device memory: in place within one process, and through a mapping on one
// host.
#pragma once

#include <string>

#include "memory/gpu/importer.hpp"

namespace sennit::memory {

/// What an endpoint's pulls share.
struct Puller {
  explicit Puller(std::size_t limit) : sources(limit) {}
  Batches batches;
  /// Of the sources in this process, whose owners may take them back and free them while a pull holds them.
  Atlas sources;
};

/// Fills a buffer from the places that tickets name. Once it is destroyed, nothing touches either buffer.
class Pull {
 public:
  enum class Need : std::uint8_t {
    nothing,  ///< Every copy is in a batch, or there is a failure.
    ticket,   ///< One that starts at position().
    mapping,  ///< The same, once the importer has the layout that it now wants.
    restart,  ///< The ticket is no longer valid.
    staging,  ///< The bytes cannot come this way, for the reason in detour().
  };

  /// `places` are those of `into`.
  Pull(Puller& puller, Importer& importer, const Buffer& into, Places& places)
      : batches_(puller.batches),
        importer_(importer),
        pieces_(into, places),
        sources_(puller.sources, true) {}
  Pull(const Pull&) = delete;
  Pull& operator=(const Pull&) = delete;
  ~Pull();

  /// Gathers the copies that a ticket allows. The ticket comes from the peer, so it is checked. A source in
  /// this process that is taken back after `valid()` has said true waits for those copies.
  Need follow(Bytes ticket, const std::function<bool()>& valid) noexcept;
  /// Whether the batches that have its copies have ended.
  bool idle() noexcept;

  [[nodiscard]] std::size_t position() const { return pieces_.position(); }
  [[nodiscard]] bool local() const { return importer_.process == this_process(); }
  /// After Need::mapping.
  [[nodiscard]] Importer::Key wanted() const { return wanted_; }
  /// What the last ticket said of further parts.
  [[nodiscard]] bool more() const { return more_; }
  [[nodiscard]] Detour detour() const { return detour_; }
  [[nodiscard]] const std::string& detail() const { return detail_; }
  [[nodiscard]] const Failure& failure() const { return failure_; }

 private:
  /// What stays the same from one block to the next.
  struct Run {
    const Allocation* to = nullptr;
    Allocation* from = nullptr;
    Span granted;  ///< All of `from`, by its owner's addresses.
    Batch* batch = nullptr;
    std::vector<Move>* moves = nullptr;
  };

  Need copy(const Grant& grant, Bytes spans);
  bool copy_whole_spans(const Run& run, Bytes& spans);
  Need begin(Run& run, const Grant& grant, Allocation* to, std::uint64_t address);
  Need stage(Detour detour, const std::string& detail = {});

  Batches& batches_;
  Importer& importer_;
  Pieces pieces_;
  Places sources_;
  std::vector<std::shared_ptr<Batch>> joined_;
  Importer::Key wanted_{};
  bool more_ = false;
  Detour detour_ = Detour::none;
  std::string detail_;
  Failure failure_;
};

}  // namespace sennit::memory
