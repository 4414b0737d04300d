// How libfabric loads the provider, and how the provider speaks back.
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/settings.hpp"
#include "libfabric/endpoint.hpp"
#include "libfabric/info.hpp"

namespace sennit::provider {
namespace {

int open_fabric(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) {
  if (attributes->name == nullptr || std::string_view(attributes->name) != provider_name) return -FI_ENODATA;
  return open_object<Fabric>(fabric, context);
}

fi_provider descriptor{
    .version = FI_VERSION(SENNIT_VERSION_MAJOR, SENNIT_VERSION_MINOR),
    .name = provider_name,
    .getinfo = get_info,
    .fabric = open_fabric,
    .cleanup = Endpoint::stop_all,
};

}  // namespace

int fabric_errno(Errc code) noexcept {
  switch (code) {
    case Errc::ok:
      return 0;
    case Errc::again:
      return FI_EAGAIN;
    case Errc::invalid_argument:
    case Errc::version:
      return FI_EINVAL;
    case Errc::truncated:
      return FI_ETRUNC;
    case Errc::canceled:
      return FI_ECANCELED;
    case Errc::no_message:
      return FI_ENOMSG;
    case Errc::unreachable:
      return FI_EHOSTUNREACH;
    case Errc::peer_lost:
      return FI_ECONNRESET;
    case Errc::protocol:
      return FI_ECONNABORTED;
    case Errc::bad_key:
      return FI_EKEYREJECTED;
    case Errc::out_of_range:
    case Errc::denied:
      return FI_EACCES;
    case Errc::key_in_use:
      return FI_ENOKEY;
    case Errc::too_large:
      return FI_EMSGSIZE;
    case Errc::exhausted:
      return FI_ENOMEM;
    case Errc::unsupported:
      return FI_EOPNOTSUPP;
    case Errc::timed_out:
      return FI_ETIMEDOUT;
    case Errc::address_in_use:
      return FI_EADDRINUSE;
    default:
      return FI_EIO;
  }
}

void log_warning(std::string_view text) noexcept {
  if (fi_log_enabled(&descriptor, FI_LOG_WARN, FI_LOG_CORE) == 0) return;
  fi_log(&descriptor, FI_LOG_WARN, FI_LOG_CORE, provider_name, 0, "%.*s\n", static_cast<int>(text.size()),
         text.data());
}

int report_exception() noexcept {
  const Error error = current_error();
  log_warning(error.what());
  return -fabric_errno(error.code());
}

const char* explain(int provider_error, const void* data, char* buffer, std::size_t size) {
  const char* text = data != nullptr && provider_error >= 0
                         ? static_cast<const char*>(data)
                         : describe(static_cast<Errc>(std::abs(provider_error)));
  if (buffer == nullptr || size == 0) return text;
  *std::copy_n(text, strnlen(text, size - 1), buffer) = 0;
  return buffer;
}

}  // namespace sennit::provider

extern "C" SENNIT_EXPORT fi_provider* fi_prov_ini() {
  using sennit::provider::descriptor;
  // libfabric skips a provider for every request newer than this.
  descriptor.fi_version = fi_version();
  sennit::provider::boundary([] {
    for (const sennit::SettingInfo& setting : sennit::setting_table()) {
      const std::string help = fmt::format("{} Accepts {}.", setting.help, setting.accepts);
      fi_param_define(&descriptor, std::string(setting.name).c_str(), FI_PARAM_STRING, "%s", help.c_str());
    }
    return 0;
  });
  return &descriptor;
}
