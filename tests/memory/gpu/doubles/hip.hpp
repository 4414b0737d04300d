#pragma once

namespace gpu_double {

/// What a hipStream_t points to in the double of HIP.
struct HipStream {
  int device = 0;
  bool busy = true;
  bool capturing = false;
};

}  // namespace gpu_double
