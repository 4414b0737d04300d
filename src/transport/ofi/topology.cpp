#include "transport/ofi/topology.hpp"

#ifdef SENNIT_HAS_HWLOC
#include <dlfcn.h>
#include <hwloc.h>
#include <sched.h>
#endif

namespace sennit::transport::ofi {

#ifdef SENNIT_HAS_HWLOC

struct Topology::Tree {
  ~Tree() {
    if (topology != nullptr) destroy(topology);
  }

  bool load() {
    // Every hwloc 2 has this name. It stays loaded, as its plug-ins expect.
    library = dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
    decltype(&hwloc_topology_init) start = nullptr;
    decltype(&hwloc_topology_set_type_filter) filter = nullptr;
    decltype(&hwloc_topology_load) read = nullptr;
    // Operating-system devices stay filtered out, since hwloc would start the GPU drivers to list them.
    return library != nullptr && find("hwloc_topology_init", start) && find("hwloc_topology_load", read) &&
           find("hwloc_topology_set_type_filter", filter) && find("hwloc_topology_destroy", destroy) &&
           find("hwloc_get_obj_by_depth", object_at) && find("hwloc_bitmap_isset", is_set) &&
           start(&topology) == 0 && filter(topology, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL) == 0 &&
           filter(topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL) == 0 && read(topology) == 0;
  }

  template <typename Function>
  bool find(const char* name, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  }

  [[nodiscard]] const hwloc_obj* device(std::optional<PciAddress> address) const {
    if (!address) return nullptr;
    for (const hwloc_obj* object = object_at(topology, HWLOC_TYPE_DEPTH_PCI_DEVICE, 0); object != nullptr;
         object = object->next_cousin) {
      const auto& pci = object->attr->pcidev;
      if (pci.domain == address->domain && pci.bus == address->bus && pci.dev == address->device &&
          pci.func == address->function) {
        return object;
      }
    }
    return nullptr;
  }

  void* library = nullptr;
  hwloc_topology_t topology = nullptr;
  decltype(&hwloc_topology_destroy) destroy = nullptr;
  decltype(&hwloc_get_obj_by_depth) object_at = nullptr;
  decltype(&hwloc_bitmap_isset) is_set = nullptr;
};

Topology::Topology() : tree_(std::make_unique<Tree>()) {
  if (!tree_->load()) tree_.reset();
}

int Topology::distance_from_here(std::optional<PciAddress> nic) const {
  const hwloc_obj* object = tree_ ? tree_->device(nic) : nullptr;
  cpu_set_t allowed;
  if (object == nullptr || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return unknown;
  while (object->cpuset == nullptr) object = object->parent;
  int far = 0;
  for (unsigned processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &allowed) && tree_->is_set(object->cpuset, processor) == 0) ++far;
  }
  return 100 * far / CPU_COUNT(&allowed);
}

int Topology::distance(std::optional<PciAddress> first, std::optional<PciAddress> second) const {
  if (!tree_) return unknown;
  const hwloc_obj* other = tree_->device(second);
  int up = 0;
  for (const hwloc_obj* left = tree_->device(first); left != nullptr; left = left->parent, ++up) {
    int down = 0;
    for (const hwloc_obj* right = other; right != nullptr; right = right->parent, ++down) {
      if (left == right) return up + down;
    }
  }
  return unknown;
}

#else

struct Topology::Tree {};
Topology::Topology() = default;
int Topology::distance_from_here(std::optional<PciAddress>) const { return unknown; }
int Topology::distance(std::optional<PciAddress>, std::optional<PciAddress>) const { return unknown; }

#endif

Topology::~Topology() = default;

}  // namespace sennit::transport::ofi
