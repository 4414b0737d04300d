// Asymmetric fences: the rare side makes a system call so that the frequent side needs no fence at all.
#pragma once

namespace sennit::os {

/// Whether fence_threads() works. Some sandboxes forbid it.
bool can_fence_threads() noexcept;
/// Acts as a full fence on every running thread of this process.
void fence_threads() noexcept;

}  // namespace sennit::os
