#include "openmpi/stream.hpp"

#include <algorithm>

#include "openmpi/request.hpp"

namespace sennit::openmpi {

std::uint64_t Stream::announce(std::size_t size) {
  static std::uint64_t streams = 0;
  if (size >> (64 - number_bits) != 0) throw Failure{MPI_ERR_COUNT};
  return size << number_bits | (streams++ % (1U << number_bits));
}

Stream::Stream(Request& request, Convertor::Use use, sennit_peer* peer, std::uint64_t announcement)
    : request_(request),
      sends_(use == Convertor::packing),
      peer_(peer),
      tag_(own_bit | (announcement % (1U << number_bits))),
      left_(size_of(announcement)),
      convertor_(request.data(), use) {
  for (Chunk& one : chunks_) one.stream = this;
}

void Stream::Chunk::on_end() noexcept {
  open = false;
  if (stream->error_ == MPI_SUCCESS && status != SENNIT_OK) stream->abort(result_of(*this));
  stream->advance();
}

void Stream::post(Chunk& next) {
  if (sends_) {
    const iovec packed{next.bytes.data(), convertor_.pack(next.bytes.data(), chunk_size)};
    const sennit_outgoing message{sizeof message, &packed, 1, tag_, 0, SENNIT_UNTIL_SENT};
    check(sennit_send_segments(network->endpoint(), peer_, &message, &next));
    left_ -= packed.iov_len;
  } else {
    check(sennit_recv(network->endpoint(), peer_, next.bytes.data(), chunk_size, tag_, 0, &next));
  }
  next.open = true;
  ++posted_;
}

void Stream::advance() noexcept {
  try {
    while (ended_ < posted_ && !chunk(ended_).open) {
      const Chunk& oldest = chunk(ended_++);
      if (sends_ || error_ != MPI_SUCCESS) continue;
      convertor_.unpack(oldest.bytes.data(), oldest.size);
      left_ -= oldest.size;
    }
    // A chunk may be a little short, so the receiver asks only for those that are sure to come.
    while (error_ == MPI_SUCCESS && posted_ - ended_ < chunks_.size() &&
           left_ > (sends_ ? 0 : (posted_ - ended_) * chunk_size)) {
      post(chunk(posted_));
    }
  } catch (...) {
    abort(current_failure());
  }
  if (std::ranges::none_of(chunks_, &Chunk::open)) request_.finish(error_);
}

void Stream::abort(int error) {
  error_ = error;
  for (Chunk& one : chunks_) {
    if (one.open) sends_ ? sennit_abort(&one) : sennit_cancel(&one);
  }
}

}  // namespace sennit::openmpi
