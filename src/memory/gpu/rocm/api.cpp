#include "memory/gpu/rocm/api.hpp"

#include "base/error.hpp"

namespace sennit::memory::rocm {

void Api::raise(hsa_status_t status, std::string_view action) const {
  const char* text = nullptr;
  if (hsa_status_string(status, &text) != HSA_STATUS_SUCCESS) text = "an unknown HSA error";
  // The runtime's text is its name for the status, a colon and a long general sentence.
  const std::string_view cause = std::string_view(text).substr(0, std::string_view(text).find(':'));
  const bool exhausted = status == HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  fail(exhausted ? Errc::exhausted : Errc::device, "cannot {}: {} ({:#x}). {}", action, cause,
       static_cast<unsigned>(status),
       exhausted ? "Check free GPU memory, `ulimit -l` and access to /dev/kfd."
                 : "Check that the buffer is still allocated, and ROCR_VISIBLE_DEVICES.");
}

}  // namespace sennit::memory::rocm
