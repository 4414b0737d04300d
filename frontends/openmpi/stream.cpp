#include "openmpi/stream.hpp"

#include <algorithm>
#include <cstring>

#include "openmpi/request.hpp"

namespace sennit::openmpi {

std::uint64_t Stream::announce(std::size_t size) {
  static std::uint64_t streams = 0;
  if (size >> (64 - number_bits) != 0) throw Failure{MPI_ERR_COUNT};
  return size << number_bits | (streams++ % (1U << number_bits));
}

Stream::Stream(Request& request, Convertor::Use use, sennit_peer* peer, std::uint64_t announcement)
    : request_(request),
      peer_(peer),
      tag_(own_bit | (announcement % (1U << number_bits))),
      size_(size_of(announcement)) {
  if (use == Convertor::packing) packer_ = std::make_unique<Convertor>(request.data(), use);
  if (!packer_ && !request.data().contiguous()) unpacker_ = std::make_unique<Unpacker>(request.data());
  for (Chunk& one : chunks_) one.stream = this;
}

void Stream::Chunk::on_end() noexcept {
  open = false;
  if (stream->error_ == MPI_SUCCESS && status != SENNIT_OK && status != SENNIT_TRUNCATED)
    stream->abort(status == SENNIT_CANCELED ? withdrawal_error(stream->request_.req_tag) : result_of(*this));
  stream->advance();
}

void Stream::send(Chunk& next, std::size_t size) {
  char* bytes = next.bytes.data();
  std::size_t filled = surplus_;
  if (filled > 0) std::memcpy(bytes, chunk(posted_ - 1).bytes.data() + chunk_size, filled);
  if (filled < size) filled += packer_->pack(bytes + filled, next.bytes.size() - filled);
  if (filled < size) throw Failure{MPI_ERR_TYPE};
  surplus_ = filled - size;
  const iovec packed{bytes, size};
  const sennit_outgoing message{sizeof message, &packed, 1, tag_, 0, SENNIT_UNTIL_SENT};
  check(sennit_send_segments(network->endpoint(), peer_, &message, &next));
}

void Stream::receive(Chunk& next) {
  const Data all = request_.data();
  const std::size_t offset = posted_ * chunk_size;
  const iovec place = !unpacker_ && offset < all.size()
                          ? iovec{all.start() + offset, std::min(chunk_size, all.size() - offset)}
                          : iovec{next.bytes.data(), chunk_size};
  check(sennit_recv(network->endpoint(), peer_, place.iov_base, place.iov_len, tag_, 0, &next));
}

void Stream::advance() noexcept {
  try {
    while (ended_ < posted_ && !chunk(ended_).open) {
      const Chunk& oldest = chunk(ended_++);
      if (!unpacker_ || error_ != MPI_SUCCESS) continue;
      unpacker_->add(oldest.bytes.data(), oldest.size);
      if (ended_ * chunk_size >= size_) unpacker_->finish();
    }
    for (; error_ == MPI_SUCCESS && posted_ - ended_ < chunks_.size() && posted_ * chunk_size < size_;
         ++posted_) {
      Chunk& next = chunk(posted_);
      packer_ ? send(next, std::min(chunk_size, size_ - posted_ * chunk_size)) : receive(next);
      next.open = true;
    }
  } catch (...) {
    abort(current_failure());
  }
  if (std::ranges::none_of(chunks_, &Chunk::open)) request_.finish(error_);
}

void Stream::abort(int error) {
  error_ = error;
  for (Chunk& one : chunks_) {
    if (one.open) packer_ ? sennit_abort(&one) : sennit_cancel(&one);
  }
}

}  // namespace sennit::openmpi
