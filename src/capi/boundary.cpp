#include "capi/boundary.hpp"

#include <array>

namespace sennit::capi {
namespace {

static_assert(SENNIT_ADDRESS_IN_USE == static_cast<int>(last_errc));

// A fixed size, since it must work without memory and during a thread's exit.
thread_local std::array<char, 2048> last_error;

}  // namespace

sennit_status failed(Errc code, const char* text) noexcept {
  const std::string_view cause = text == nullptr ? describe(code) : text;
  last_error[cause.copy(last_error.data(), last_error.size() - 1)] = 0;
  return static_cast<sennit_status>(code);
}

sennit_status failed() noexcept {
  const Error error = current_error();
  return failed(error.code(), error.what());
}

void fail_as_null(const char* what) {
  fail(Errc::invalid_argument, "the {} is null or empty, or has been moved from", what);
}

void fail_as_unsized(const char* type, std::size_t size) {
  fail(Errc::invalid_argument, "this {} has a struct_size of {}. Set that to its sizeof.", type, size);
}

}  // namespace sennit::capi

const char* sennit_version() { return SENNIT_VERSION; }

const char* sennit_status_text(sennit_status status) {
  return status == SENNIT_PENDING ? "the request is still open" : describe(static_cast<sennit::Errc>(status));
}

const char* sennit_last_error() { return sennit::capi::last_error.data(); }
