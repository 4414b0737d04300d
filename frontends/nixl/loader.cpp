// libplugin_SENNIT.so, which NIXL opens. It checks NIXL's release, and only then loads the back end.
//
// The two are apart because NIXL's folder holds a link to this file, and the dynamic linker would look for
// libsennit beside the link.
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "nixl/release.hpp"

namespace sennit::nixl {
namespace {

std::string running_release() {
  const std::unique_ptr<void, int (*)(void*)> library(dlopen(common_library, RTLD_LAZY | RTLD_NOLOAD),
                                                      dlclose);
  const link_map* map = nullptr;
  return library && dlinfo(library.get(), RTLD_DI_LINKMAP, &map) == 0 ? release_of(map->l_name) : "";
}

std::string own_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_folder), &self);
  const std::unique_ptr<char, void (*)(void*)> path(realpath(self.dli_fname, nullptr), std::free);
  if (!path) throw std::runtime_error("libplugin_SENNIT.so has gone. Run sennit nixl install again.");
  const std::string file = path.get();
  return file.substr(0, file.rfind('/'));
}

void* load() {
  if (const std::string objection = objection_to(running_release()); !objection.empty())
    throw std::runtime_error(objection);
  void* library = dlopen((own_folder() + "/../libsennit-nixl.so").c_str(), RTLD_NOW | RTLD_NODELETE);
  void* plugin = library == nullptr ? nullptr : dlsym(library, "sennit_nixl_plugin");
  if (plugin == nullptr) {
    throw std::runtime_error(std::string(dlerror()) +
                             ". libplugin_SENNIT.so must be a link, not a copy: run sennit nixl install.");
  }
  return plugin;
}

}  // namespace
}  // namespace sennit::nixl

extern "C" [[gnu::visibility("default")]] void* nixl_plugin_init() try {
  return sennit::nixl::load();
} catch (const std::exception& error) {
  dprintf(STDERR_FILENO, "sennit: %s\n", error.what());
  return nullptr;
}

extern "C" [[gnu::visibility("default")]] void nixl_plugin_fini() {}
