// What `sennit run` tells Open MPI. These values choose the libfabric provider, and the hook replaces them
// in each rank whose Open MPI fits the component.
#pragma once

namespace sennit::openmpi {

/// It leaves ob1 alone, but differs from a user's own `ob1`, which the hook respects.
constexpr const char* undecided_pml = "^cm,ucx,yalla";
constexpr const char* undecided_btl = "ofi,self";
/// Naming a component that a release lacks is an error, so this names the unwanted ones.
constexpr const char* undecided_osc = "^ucx,portals4";

/// If this is set, the hook prints a line that starts with `verdict` and says what a rank would get.
constexpr const char* inquiry = "OMPI_MCA_hook_sennit_inquiry";
constexpr const char* verdict = "sennit verdict: ";
constexpr const char* fits = "fits";

constexpr const char* consequence = "so the job uses the slower libfabric provider";
constexpr const char* mismatch_fix = "Build Sennit for this Open MPI: make install OPENMPI=ITS_PREFIX.";
constexpr const char* uneven_hosts =
    "Sennit's component serves only some ranks of this job. Give all hosts the same Open MPI and Sennit, "
    "which `sennit doctor --mpirun PATH` checks, or set OMPI_MCA_pml=ob1.";
constexpr const char* no_hook = "this Open MPI loads no components, or Sennit was built without its own";
constexpr const char* no_hook_fix = "Use Debian's or conda-forge's Open MPI, and build Sennit with make.";

}  // namespace sennit::openmpi
