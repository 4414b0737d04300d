// The link contract on every link. With SENNIT_TEST_RAIL set, it runs only on the ofi link over that rail,
// or, if that is empty, over the NIC that Sennit would choose.
#include <cstdlib>

#include "transport/contract/site.hpp"
#include "transport/self/self_link.hpp"
#include "transport/shm/shm_link.hpp"
#include "transport/tcp/tcp_link.hpp"
#ifdef SENNIT_HAS_OFI
#include "transport/ofi/library.hpp"
#include "transport/ofi/ofi_link.hpp"
#endif

namespace sennit::test {
namespace {

#ifdef SENNIT_HAS_OFI
Rig ofi_rig(const std::string& name, const std::string& rail) {
  const bool sockets = rail == "tcp";
  const bool rma =
      sockets ? transport::ofi::library().version >= FI_VERSION(1, 18) : rail.empty() || rail == "verbs";
  return {.name = name,
          .make = transport::make_ofi_link,
          .pulls = rma,
          .rail = rail,
          .one_sided = rma,
          .needs_target = sockets};
}
#endif

std::vector<Rig> rigs() {
  std::vector<Rig> all{{.name = "self", .make = transport::make_self_link, .local = true, .self = true},
                       {.name = "shm", .make = transport::make_shm_link, .local = true, .one_sided = true},
                       {.name = "tcp", .make = transport::make_tcp_link},
                       {.name = "tls", .make = transport::make_tcp_link, .encrypted = true}};
#ifdef SENNIT_HAS_OFI
  if (const char* rail = std::getenv("SENNIT_TEST_RAIL")) return {ofi_rig("nic", rail)};
  all.push_back(ofi_rig("ofi_tcp", "tcp"));
#endif
  return all;
}

INSTANTIATE_TEST_SUITE_P(Links, LinkContract, testing::ValuesIn(rigs()), testing::PrintToStringParamName());

}  // namespace
}  // namespace sennit::test
