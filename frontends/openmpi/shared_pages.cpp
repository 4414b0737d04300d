#include "openmpi/shared_pages.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>
#include <system_error>
#include <utility>

namespace sennit::openmpi {
namespace {

void expect(bool success, const std::string& what) {
  if (!success) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

SharedPages::~SharedPages() {
  close_door();
  if (data_ != nullptr) munmap(data_, size_);
}

SharedPages::Handle SharedPages::make(std::size_t size) {
  // Past this limit, the kernel would end the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size)
    throw std::system_error(EFBIG, std::generic_category(), "ulimit -f");
  descriptor_ = memfd_create("sennit-board", MFD_CLOEXEC);
  struct stat file {};
  expect(descriptor_ >= 0 && ftruncate(descriptor_, static_cast<off_t>(size)) == 0 &&
             fstat(descriptor_, &file) == 0,
         "making shared memory");
  map(size);
  return {getpid(), descriptor_, file.st_dev, file.st_ino};
}

void SharedPages::join(const Handle& handle, std::size_t size) {
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
  struct stat file {};
  expect(stat(path.c_str(), &file) == 0, path);
  // In another PID namespace, that is some other process's file.
  if (file.st_dev != handle.device || file.st_ino != handle.inode)
    throw std::system_error(ESRCH, std::generic_category(), path);
  descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  expect(descriptor_ >= 0, path);
  map(size);
}

void SharedPages::close_door() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

void SharedPages::map(std::size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  expect(start != MAP_FAILED, "mapping shared memory");
  data_ = static_cast<char*>(start);
  size_ = size;
}

}  // namespace sennit::openmpi
