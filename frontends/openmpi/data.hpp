// A buffer as MPI describes it, and the ways to get at its bytes.
#pragma once

#include <sys/uio.h>

#include <array>
#include <memory>
#include <vector>

#include "openmpi/open_mpi.hpp"
#include "openmpi/rows.hpp"

namespace sennit::openmpi {

struct Data {
  Data(const void* buffer, std::size_t elements, ompi_datatype_t* datatype)
      : address(const_cast<void*>(buffer)), count(elements), type(datatype) {}

  [[nodiscard]] std::size_t size() const { return count * type->super.size; }
  [[nodiscard]] bool contiguous() const {
    constexpr unsigned dense = OPAL_DATATYPE_FLAG_CONTIGUOUS | OPAL_DATATYPE_FLAG_NO_GAPS;
    const unsigned flags = type->super.flags & dense;
    return flags == dense || (flags == OPAL_DATATYPE_FLAG_CONTIGUOUS && count == 1) || size() == 0;
  }
  /// The first byte of contiguous data. The address may be MPI_BOTTOM, or a place in a window.
  [[nodiscard]] char* start() const {
    return reinterpret_cast<char*>(reinterpret_cast<std::uintptr_t>(address) + type->super.true_lb);
  }

  void* address;
  std::size_t count;
  ompi_datatype_t* type;
};

using Bytes = std::unique_ptr<char[]>;
inline Bytes allocate(std::size_t size) { return std::make_unique_for_overwrite<char[]>(size); }

/// Packs or unpacks data from its start on. It reaches device memory if Open MPI does.
class Convertor {
 public:
  enum Use { packing, unpacking, listing };

  Convertor(const Data& data, Use use);
  Convertor(const Convertor&) = delete;
  Convertor& operator=(const Convertor&) = delete;
  ~Convertor();

  /// Returns how many bytes it wrote: all that are left, or nearly `room`.
  std::size_t pack(void* to, std::size_t room);
  /// Drops what does not fit.
  void unpack(const void* from, std::size_t size);
  /// Only the program's own threads may then use it.
  [[nodiscard]] bool on_device() const;
  [[nodiscard]] bool takes_any_piece() const { return rows_.has_value(); }

 private:
  friend class Blocks;
  std::optional<Rows> rows_;  ///< If it is set, Open MPI's state is unused.
  opal_convertor_t state_;
};

Bytes pack(const Data& data);

/// The contiguous pieces of data, in order.
class Blocks {
 public:
  explicit Blocks(const Data& data);

  /// What is left of the present one; empty at the end.
  iovec peek();
  void skip(std::size_t size);

 private:
  std::unique_ptr<Convertor> convertor_;
  std::uint32_t next_ = 0;
  std::uint32_t count_ = 0;
  std::array<iovec, 64> batch_;
};

/// Unpacks bytes that come in pieces of any size. Open MPI's own needs each piece to finish the element that
/// the last one began, and overruns a buffer if that has more than 16 bytes.
class Unpacker {
 public:
  explicit Unpacker(const Data& data);

  [[nodiscard]] bool on_device() const { return convertor_.on_device(); }
  /// Drops what does not fit.
  void add(const char* bytes, std::size_t size) noexcept;
  /// After the last piece. Throws if any has failed.
  void finish();

 private:
  void scatter(const char* bytes, std::size_t size);

  Convertor convertor_;
  std::unique_ptr<Blocks> blocks_;  ///< Set if it has such elements.
  std::array<char, 64> gathered_;
  std::size_t gathered_size_ = 0;
  int error_ = MPI_SUCCESS;
};

/// Larger data is not packed whole.
constexpr std::size_t most_packed = 32 << 10;

/// Its pieces, if they are long enough to be moved where they lie; otherwise none.
std::vector<iovec> long_blocks(const Data& data);

}  // namespace sennit::openmpi
