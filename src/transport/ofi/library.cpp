#include "transport/ofi/library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <new>

#include "base/error.hpp"
#include "os/descriptor.hpp"

namespace sennit::transport::ofi {
namespace {

constexpr const char* soname = "libfabric.so.1";
constexpr std::uint32_t oldest_version = FI_VERSION(1, 17);
/// The newest API whose additions library.hpp knows.
constexpr std::uint32_t newest_version = FI_VERSION(1, 22);

template <typename Function>
void find(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) fail(Errc::unsupported, "{} has no function {}", soname, name);
}

Library load_library() {
  // A second copy would not know the first one's providers. The handle is kept for good, since providers
  // leave threads behind.
  void* handle = dlopen(soname, RTLD_NOW | RTLD_NOLOAD);
  if (handle == nullptr) handle = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(Errc::unsupported, "{}. Install libfabric, or put its folder in LD_LIBRARY_PATH", dlerror());
  }
  Library loaded{};
  decltype(&fi_version) version = nullptr;
  find(handle, "fi_version", version);
  find(handle, "fi_getinfo", loaded.getinfo);
  find(handle, "fi_freeinfo", loaded.freeinfo);
  find(handle, "fi_dupinfo", loaded.dupinfo);
  find(handle, "fi_fabric", loaded.fabric);
  find(handle, "fi_strerror", loaded.strerror);
  if (version() < oldest_version) {
    fail(Errc::unsupported, "libfabric {}.{} is too old. Install 1.17 or later", FI_MAJOR(version()),
         FI_MINOR(version()));
  }
  loaded.version = std::min(version(), newest_version);
  return loaded;
}

}  // namespace

const Library& library() {
  static const Library loaded = load_library();
  return loaded;
}

Info duplicate(const fi_info* info) {
  Info copy(library().dupinfo(info));
  if (!copy) throw std::bad_alloc();
  return copy;
}

std::string explain(long result) {
  const auto number = static_cast<int>(std::labs(result));
  if (number == EMFILE || number == ENFILE) return os::system_error("open a descriptor", number).what();
  return library().strerror(number);
}

void check(std::string_view call, long result) {
  if (result < 0) fail(Errc::device, "{}: {}", call, explain(result));
}

}  // namespace sennit::transport::ofi
