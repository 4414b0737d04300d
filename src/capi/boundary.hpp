// No exception crosses the C interface, and no struct of the program's is read beyond its stated size.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "sennit/sennit.h"

namespace sennit::capi {

/// These set the thread's last error. The second is for a catch block.
[[gnu::cold, gnu::noinline]] sennit_status failed(Errc code, const char* text) noexcept;
[[gnu::cold, gnu::noinline]] sennit_status failed() noexcept;

template <typename Call>
sennit_status guarded(Call&& call) noexcept {
  try {
    call();
    return SENNIT_OK;
  } catch (...) {
    return failed();
  }
}

[[noreturn, gnu::cold, gnu::noinline]] void fail_as_null(const char* what);
[[noreturn, gnu::cold, gnu::noinline]] void fail_as_unsized(const char* type, std::size_t size);

template <typename Object>
Object& given(Object* pointer, const char* what) {
  if (pointer == nullptr) [[unlikely]]
    fail_as_null(what);
  return *pointer;
}

/// A struct of this release or a later one.
template <typename Struct>
Struct& sized(Struct* pointer, const char* type) {
  if (given(pointer, type).struct_size < sizeof(Struct)) [[unlikely]]
    fail_as_unsized(type, pointer->struct_size);
  return *pointer;
}

/// The same for an input, which must ask for nothing that this release does not know.
template <typename Struct>
const Struct& understood(const Struct* pointer, const char* type) {
  const Bytes all(reinterpret_cast<const std::byte*>(pointer), sized(pointer, type).struct_size);
  if (std::ranges::any_of(all.subspan(sizeof(Struct)), [](std::byte byte) { return byte != std::byte{0}; }))
    fail(Errc::unsupported, "this {} sets fields of a later release. Upgrade libsennit.", type);
  return *pointer;
}

}  // namespace sennit::capi
