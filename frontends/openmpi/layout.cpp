// Whether the Open MPI that has loaded us lays out its structures as our headers do. Nothing else in this
// build runs before that is known.
#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstdio>
#include <cstring>

#include "openmpi/open_mpi.hpp"

namespace sennit::openmpi {
namespace {

struct Size {
  const opal_class_t& theirs;
  std::size_t ours;
};
#define SENNIT_SIZE(type) \
  Size { *OBJ_CLASS(type), sizeof(type) }

/// A symbol's own size, for what has no class.
std::size_t size_of_symbol(const void* address) {
  Dl_info info{};
  void* symbol = nullptr;
  const bool found = dladdr1(address, &info, &symbol, RTLD_DL_SYMENT) != 0 && symbol != nullptr;
  return found ? static_cast<const ElfW(Sym)*>(symbol)->st_size : 0;
}

const char* mismatch() {
  static std::array<char, 128> text;
  for (const Size& size :
       {SENNIT_SIZE(opal_object_t), SENNIT_SIZE(ompi_request_t), SENNIT_SIZE(mca_pml_base_request_t),
        SENNIT_SIZE(ompi_communicator_t), SENNIT_SIZE(ompi_group_t), SENNIT_SIZE(opal_proc_t),
        SENNIT_SIZE(opal_datatype_t), SENNIT_SIZE(ompi_datatype_t), SENNIT_SIZE(opal_convertor_t),
        SENNIT_SIZE(ompi_message_t), SENNIT_SIZE(ompi_win_t)}) {
    if (size.theirs.cls_sizeof == size.ours) continue;
    std::snprintf(text.data(), text.size(), "its %s has %zu bytes, not %zu", size.theirs.cls_name,
                  size.theirs.cls_sizeof, size.ours);
    return text.data();
  }
  if (size_of_symbol(&mca_pml) != sizeof mca_pml) return "its table of PML functions has another size";
  if (size_of_symbol(&ompi_request_functions) != sizeof ompi_request_functions)
    return "its table of waits has another size";
#if OMPI_MAJOR_VERSION == 4
  if (size_of_symbol(&opal_pmix) != sizeof opal_pmix) return "its table of PMIx functions has another size";
#else
  if (size_of_symbol(&mca_part) != sizeof mca_part) return "its table for partitions has another size";
#endif
  // Fields can move within a structure that keeps its size.
  const ompi_datatype_t& known = *MPI_DOUBLE;
  if (known.super.size != sizeof(double) || known.super.true_ub != sizeof(double) ||
      (known.super.flags & OPAL_DATATYPE_FLAG_NO_GAPS) == 0 || std::strcmp(known.name, "MPI_DOUBLE") != 0) {
    return "its datatypes have their fields elsewhere";
  }
  if (!OMPI_GROUP_SPARSE && ompi_use_sparse_group_storage) return "it stores groups sparsely";
  return nullptr;
}

}  // namespace
}  // namespace sennit::openmpi

/// Null if it fits.
extern "C" [[gnu::visibility("default")]] const char* sennit_openmpi_mismatch() {
  return sennit::openmpi::mismatch();
}
