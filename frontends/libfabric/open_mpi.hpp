// Open MPI's btl ofi, set to carry messages, cannot learn of a lost peer as other programs do. Its receives
// name no sender, so a loss fails none of them. And by release it answers an error entry by ending the job,
// by ignoring it, or by blaming whichever peer has address 0.
#pragma once

#include <cstdlib>

#include "base/log.hpp"
#include "base/text.hpp"
#include "libfabric/limits.hpp"
#include "openmpi/variables.hpp"

namespace sennit::provider {

enum class OpenMpi : std::uint8_t {
  no,
  ordinary,  ///< A loss must end the job. Every release does that when fi_cq_read itself fails.
  tolerant,  ///< Under ULFM the launcher tells the survivors, and a loss must not end them.
};

/// Whether that component is what opens such an endpoint.
inline OpenMpi recognise_open_mpi(const fi_info& info) {
  if ((info.caps & limit::operations) != (FI_MSG | FI_RMA | FI_ATOMIC) ||
      std::getenv("OMPI_MCA_btl_ofi_mode") == nullptr || std::getenv("PMIX_RANK") == nullptr) {
    return OpenMpi::no;
  }
  const char* tolerant = std::getenv("OMPI_MCA_mpi_ft_enable");
  return tolerant != nullptr && parse_switch(tolerant).value_or(false) ? OpenMpi::tolerant
                                                                       : OpenMpi::ordinary;
}

/// Sennit's hook would have replaced this value, and given its own reason.
inline void warn_if_the_hook_never_ran() {
  const auto has = [](const char* name, std::string_view value) {
    const char* found = std::getenv(name);
    return found != nullptr && found == value;
  };
  if (!has("OMPI_MCA_pml", openmpi::undecided_pml) || !has("PMIX_RANK", "0")) return;
  warn_once("component",
            fmt::format("{}, {}. {}", openmpi::no_hook, openmpi::consequence, openmpi::no_hook_fix));
}

}  // namespace sennit::provider
