// A double of the calls of libamdhip64 by which Sennit waits for a stream. A stream is a HipStream of the
// test's.
#include "hip.hpp"

#include <utility>

#include "board.hpp"

using gpu_double::HipStream;

namespace {

constexpr int invalid_handle = 400;
constexpr int not_ready = 600;

struct Event {
  int device;
  const HipStream* stream;
};

thread_local int current_device = 0;
thread_local int last_error = 0;
thread_local int capture_mode = 0;

int failing(int error) { return last_error = error; }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

DOUBLE_EXPORT int hipGetLastError() { return std::exchange(last_error, 0); }
DOUBLE_EXPORT int hipDeviceSynchronize() { return 0; }

DOUBLE_EXPORT int hipGetDevice(int* device) {
  *device = current_device;
  return 0;
}

DOUBLE_EXPORT int hipSetDevice(int device) {
  current_device = device;
  return 0;
}

DOUBLE_EXPORT int hipThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

DOUBLE_EXPORT int hipStreamIsCapturing(const HipStream* stream, int* status) {
  *status = stream != nullptr && stream->capturing ? 1 : 0;
  return 0;
}

DOUBLE_EXPORT int hipStreamSynchronize(HipStream* stream) {
  if (stream != nullptr) stream->busy = false;
  return 0;
}

DOUBLE_EXPORT int hipEventCreateWithFlags(Event** event, unsigned /*flags*/) {
  *event = new Event{current_device, nullptr};
  return 0;
}

DOUBLE_EXPORT int hipEventRecord(Event* event, const HipStream* stream) {
  if (event->device != (stream != nullptr ? stream->device : current_device)) return failing(invalid_handle);
  event->stream = stream;
  return 0;
}

DOUBLE_EXPORT int hipEventQuery(const Event* event) {
  return event->stream != nullptr && event->stream->busy ? failing(not_ready) : 0;
}

DOUBLE_EXPORT int hipEventDestroy(Event* event) {
  delete event;
  return 0;
}

// NOLINTEND(readability-identifier-naming)
