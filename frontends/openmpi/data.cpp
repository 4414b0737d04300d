#include "openmpi/data.hpp"

#include <algorithm>

namespace sennit::openmpi {

Convertor::Convertor(const Data& data, Use use) : rows_(use == listing ? std::nullopt : Rows::of(data)) {
  if (rows_) return;
  OBJ_CONSTRUCT(&state_, opal_convertor_t);
  const auto prepare =
      use == unpacking ? opal_convertor_copy_and_prepare_for_recv : opal_convertor_copy_and_prepare_for_send;
  prepare(ompi_mpi_local_convertor, &data.type->super, data.count, data.address, 0, &state_);
}

Convertor::~Convertor() {
  if (!rows_) OBJ_DESTRUCT(&state_);
}

std::size_t Convertor::pack(void* to, std::size_t room) {
  if (rows_) return rows_->pack(static_cast<char*>(to), room);
  iovec piece{to, room};
  std::uint32_t pieces = 1;
  if (opal_convertor_pack(&state_, &piece, &pieces, &room) < 0) throw Failure{MPI_ERR_TYPE};
  return room;
}

void Convertor::unpack(const void* from, std::size_t size) {
  if (rows_) return rows_->unpack(static_cast<const char*>(from), size);
  size = std::min(size, state_.local_size - state_.bConverted);
  if (size == 0) return;
  iovec piece{const_cast<void*>(from), size};
  std::uint32_t pieces = 1;
  if (opal_convertor_unpack(&state_, &piece, &pieces, &size) < 0) throw Failure{MPI_ERR_TYPE};
}

bool Convertor::on_device() const {
  if (rows_) return false;
#if OMPI_MAJOR_VERSION == 4
  return (state_.flags & (CONVERTOR_CUDA | CONVERTOR_CUDA_UNIFIED)) != 0;
#else
  return (state_.flags & (CONVERTOR_ACCELERATOR | CONVERTOR_ACCELERATOR_UNIFIED)) != 0;
#endif
}

Bytes pack(const Data& data) {
  Bytes bytes = allocate(data.size());
  if (data.size() > 0) Convertor(data, Convertor::packing).pack(bytes.get(), data.size());
  return bytes;
}

Unpacker::Unpacker(const Data& data) : convertor_(data, Convertor::unpacking) {
  const ompi_datatype_t& wide = *MPI_C_LONG_DOUBLE_COMPLEX;
  if ((data.type->super.bdt_used & wide.super.bdt_used) != 0 && !convertor_.takes_any_piece() && !on_device())
    blocks_ = std::make_unique<Blocks>(data);
}

void Unpacker::scatter(const char* bytes, std::size_t size) {
  for (iovec block = blocks_->peek(); size > 0 && block.iov_len > 0; block = blocks_->peek()) {
    const std::size_t some = std::min(size, block.iov_len);
    std::copy_n(bytes, some, static_cast<char*>(block.iov_base));
    blocks_->skip(some);
    bytes += some;
    size -= some;
  }
}

void Unpacker::add(const char* bytes, std::size_t size) noexcept try {
  if (convertor_.takes_any_piece()) return convertor_.unpack(bytes, size);
  if (blocks_) return scatter(bytes, size);
  while (size > 0 && (gathered_size_ > 0 || size < gathered_.size())) {
    const std::size_t some = std::min(size, gathered_.size() - gathered_size_);
    std::copy_n(bytes, some, gathered_.data() + gathered_size_);
    bytes += some;
    size -= some;
    gathered_size_ += some;
    if (gathered_size_ == gathered_.size())
      convertor_.unpack(gathered_.data(), std::exchange(gathered_size_, 0));
  }
  convertor_.unpack(bytes, size);
} catch (...) {
  error_ = current_failure();
}

void Unpacker::finish() {
  check(error_);
  convertor_.unpack(gathered_.data(), std::exchange(gathered_size_, 0));
}

Blocks::Blocks(const Data& data) {
  if (data.contiguous()) {
    batch_[count_++] = {data.start(), data.size()};
  } else {
    convertor_ = std::make_unique<Convertor>(data, Convertor::listing);
  }
}

iovec Blocks::peek() {
  for (;;) {
    while (next_ < count_ && batch_[next_].iov_len == 0) ++next_;
    if (next_ < count_) return batch_[next_];
    if (!convertor_) return {};
    next_ = 0;
    count_ = batch_.size();
    std::size_t size = SIZE_MAX;
    if (opal_convertor_raw(&convertor_->state_, batch_.data(), &count_, &size) != 0) convertor_.reset();
  }
}

void Blocks::skip(std::size_t size) {
  iovec& block = batch_[next_];
  block = {reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(block.iov_base) + size),
           block.iov_len - size};
}

std::vector<iovec> long_blocks(const Data& data) {
  constexpr std::size_t least_mean = 1024;
  constexpr std::size_t grace = 16;
  std::vector<iovec> all;
  Blocks blocks(data);
  std::size_t size = 0;
  for (iovec block = blocks.peek(); block.iov_len > 0; block = blocks.peek()) {
    all.push_back(block);
    blocks.skip(block.iov_len);
    size += block.iov_len;
    if (all.size() > grace + size / least_mean) return {};
  }
  return all;
}

}  // namespace sennit::openmpi
