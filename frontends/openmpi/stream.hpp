// A large message whose bytes lie in short pieces. An empty message stands for it in the order of matching,
// and once that is matched, the bytes follow in chunks that are packed and unpacked while others travel.
#pragma once

#include "openmpi/data.hpp"
#include "openmpi/network.hpp"

namespace sennit::openmpi {

class Request;

/// Every call needs the lock.
class Stream {
 public:
  /// The value of the message that stands for a new stream, and the size that such a value tells.
  static std::uint64_t announce(std::size_t size);
  static std::size_t size_of(std::uint64_t announcement) { return announcement >> number_bits; }

  /// It finishes the request, which may then destroy it.
  Stream(Request& request, Convertor::Use use, sennit_peer* peer, std::uint64_t announcement);
  void advance() noexcept;
  void abort(int error);

 private:
  static constexpr unsigned number_bits = 22;
  static constexpr std::size_t chunk_size = 32 << 10;  ///< Of all but the last.
  static constexpr std::size_t slack = 128;            ///< Packing stops only between elements.

  struct Chunk final : Operation {
    void on_end() noexcept override;

    Stream* stream = nullptr;
    bool open = false;
    std::array<char, chunk_size + slack> bytes;
  };

  void send(Chunk& next, std::size_t size);
  void receive(Chunk& next);
  Chunk& chunk(std::size_t number) { return chunks_[number % chunks_.size()]; }

  Request& request_;
  sennit_peer* const peer_;
  const std::uint64_t tag_;
  const std::size_t size_;
  std::size_t surplus_ = 0;  ///< Packed behind the last chunk, for the next.
  std::unique_ptr<Convertor> packer_;
  std::unique_ptr<Unpacker> unpacker_;  ///< Unless the chunks land where they belong.
  std::size_t posted_ = 0;
  std::size_t ended_ = 0;
  int error_ = MPI_SUCCESS;
  std::array<Chunk, 4> chunks_;
};

}  // namespace sennit::openmpi
