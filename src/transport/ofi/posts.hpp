// The reads and writes that one NIC has under way.
#pragma once

#include "transport/ofi/rail.hpp"

namespace sennit::transport::ofi {

struct Post;

/// What waits for some posts.
class Errand {
 public:
  /// Called like Operation::Owner::on_done. `word` is what a read_word() found.
  virtual void on_done(const Post& post, bool succeeded, std::uint64_t word) = 0;

  List<Post, Errand> posts;

 protected:
  ~Errand() = default;
};

struct Post : Operation, ListHook<Errand> {
  Errand* errand = nullptr;
  std::size_t size = 0;
  std::size_t mark = 0;  ///< The errand's own. It starts as 0.
};

class Posts final : Operation::Owner {
 public:
  explicit Posts(Rail& rail);

  struct Piece {
    bool writes;
    MutableBytes local;
    void* descriptor;
    Place remote;
    bool more;  ///< Another piece follows on this route at once.
  };
  // These return null if the NIC is busy or the route broke. The errand may be null.
  Post* post(Route& route, const Piece& piece, Errand* errand);
  /// Reads up to 8 bytes into memory of its own.
  Post* read_word(Route& route, Place from, std::size_t size, Errand* errand);

  [[nodiscard]] std::size_t room() const { return room_; }
  [[nodiscard]] bool busy() const { return room_ < posts_.size(); }

 private:
  void on_done(Operation& operation, std::size_t received, int error) override;
  std::uint64_t& word_of(const Post& post) { return words_[&post - posts_.data()]; }

  Rail& rail_;
  std::array<Post, Rail::max_accesses> posts_{};
  std::array<std::uint64_t, Rail::max_accesses> words_{};
  std::unique_ptr<Region> words_region_;
  List<Post, Errand> spare_;
  std::size_t room_ = Rail::max_accesses;
};

}  // namespace sennit::transport::ofi
