// What the process itself can tell about an address, with no help from a GPU's driver.
#pragma once

namespace sennit::memory {

/// Whether it lies below the program break, where no driver maps a GPU's memory. It makes no system call.
bool in_heap(const void* address) noexcept;

/// Whether the processor can read it. It takes one trivial system call.
bool readable(const void* address) noexcept;
/// The same, but a page that was readable a short while ago still counts as that.
bool lately_readable(const void* address) noexcept;

}  // namespace sennit::memory
