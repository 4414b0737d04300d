#include "memory/gpu/library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.hpp"

namespace sennit::memory {

Library::Library(const char* name) : name_(name), handle_(dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) {
    fail(Errc::unsupported, "cannot load {}. If this node has such a GPU, add its folder to LD_LIBRARY_PATH.",
         dlerror());
  }
}

bool Library::loaded(const char* name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD) != nullptr; }

std::string Library::path_of_loaded(std::string_view prefix) {
  std::pair<std::string_view, const char*> search{prefix, ""};
  const auto consider = [](dl_phdr_info* library, std::size_t, void* data) {
    auto& [start, found] = *static_cast<std::pair<std::string_view, const char*>*>(data);
    const std::string_view path = library->dlpi_name;
    if (!path.substr(path.rfind('/') + 1).starts_with(start)) return 0;
    found = library->dlpi_name;
    return 1;
  };
  dl_iterate_phdr(consider, &search);
  return search.second;
}

std::uint64_t Library::loads() {
  std::uint64_t count = 0;
  const auto read_first = [](dl_phdr_info* library, std::size_t, void* result) {
    *static_cast<std::uint64_t*>(result) = library->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(read_first, &count);
  return count;
}

void* Library::find(const char* symbol) const { return dlsym(handle_, symbol); }

void* Library::require(const char* symbol) const {
  void* address = find(symbol);
  if (address == nullptr) fail(Errc::unsupported, "{} lacks {}. Install a newer GPU driver.", name_, symbol);
  return address;
}

bool any_file_exists(std::initializer_list<const char*> paths) {
  return std::ranges::any_of(paths, [](const char* path) { return access(path, F_OK) == 0; });
}

void stay_loaded() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&stay_loaded), &self) != 0) {
    dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  }
}

}  // namespace sennit::memory
