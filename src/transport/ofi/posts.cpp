#include "transport/ofi/posts.hpp"

namespace sennit::transport::ofi {

Posts::Posts(Rail& rail) : rail_(rail) {
  for (Post& post : posts_) {
    post.owner = this;
    spare_.push_back(post);
  }
}

Post* Posts::post(Route& route, const Piece& piece, Errand* errand) {
  Post* post = spare_.back();
  if (post == nullptr) return nullptr;
  const iovec local{piece.local.data(), piece.local.size()};
  const fi_rma_iov remote{piece.remote.address, local.iov_len, piece.remote.key};
  void* descriptor = piece.descriptor;
  const fi_msg_rma call{&local, &descriptor, 1, route.address, &remote, 1, static_cast<fi_context2*>(post),
                        0};
  const std::uint64_t flags = FI_COMPLETION | (piece.more ? FI_MORE : 0);
  // On a connection, a read behind the writes shows that they have landed, which verbs cannot tell otherwise.
  const ssize_t result = piece.writes ? fi_writemsg(route.endpoint, &call,
                                                    flags | (rail_.connected() ? 0 : FI_DELIVERY_COMPLETE))
                                      : fi_readmsg(route.endpoint, &call, flags);
  if (result != 0) [[unlikely]] {
    if (result != -FI_EAGAIN)
      route.mark_broken(fmt::format("{}: {}", piece.writes ? "fi_writemsg" : "fi_readmsg", explain(result)));
    return nullptr;
  }
  List<Post, Errand>::remove(*post);
  --room_;
  post->errand = errand;
  post->size = local.iov_len;
  post->mark = 0;
  if (errand != nullptr) errand->posts.push_back(*post);
  route.track(*post);
  ++route.accesses;
  route.access_bytes += post->size;
  return post;
}

Post* Posts::read_word(Route& route, Place from, std::size_t size, Errand* errand) {
  if (spare_.empty()) return nullptr;
  if (rail_.registers_local() && (!words_region_ || !words_region_->usable())) {
    try {
      words_region_ = rail_.enrol(std::as_writable_bytes(std::span(words_)), FI_READ);
    } catch (const Error& error) {
      route.mark_broken(error.what());
      return nullptr;
    }
  }
  const MutableBytes word = std::as_writable_bytes(std::span(&word_of(*spare_.back()), 1)).first(size);
  return post(route, {false, word, words_region_ ? words_region_->descriptor() : nullptr, from, false},
              errand);
}

void Posts::on_done(Operation& operation, std::size_t /*received*/, int error) {
  auto& post = static_cast<Post&>(operation);
  Route& route = *post.route;
  --route.accesses;
  route.access_bytes -= post.size;
  if (error != 0) {
    route.mark_broken(fmt::format("reading or writing: {}", explain(error)));
  } else {
    route.proven = true;
  }
  List<Post, Errand>::remove(post);
  if (post.errand != nullptr) post.errand->on_done(post, error == 0, word_of(post));
  spare_.push_back(post);
  ++room_;
}

}  // namespace sennit::transport::ofi
