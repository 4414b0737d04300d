#include "os/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace sennit::os {

Descriptor create_shared_memory(const char* label, std::size_t size) {
  require_file_size("create shared memory", size);
  Descriptor memory = Descriptor::open("create shared memory",
                                       [&] { return memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(memory.get(), static_cast<off_t>(size)) != 0) throw_errno("size shared memory");
  if (fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("seal shared memory");
  }
  return memory;
}

Mapping::Mapping(int descriptor) {
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(descriptor, &status) != 0 || status.st_size <= 0) {
    fail(Errc::protocol, "the peer passed something other than sealed shared memory");
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) throw_errno("map shared memory");
  data_ = static_cast<std::byte*>(data);
  size_ = size;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace sennit::os
