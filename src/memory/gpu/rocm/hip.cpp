// Streams belong to HIP, of which the HSA runtime knows nothing. Sennit uses the HIP that the program has
// loaded.
#include <bit>
#include <mutex>

#include "memory/gpu/rocm/api.hpp"

namespace sennit::memory::rocm {
namespace {

// From hip_runtime_api.h, which building Sennit does not need.
constexpr int hip_not_ready = 600;
constexpr unsigned hip_event_disable_timing = 2;
constexpr int hip_capture_mode_relaxed = 2;

struct Hip {
  explicit Hip(const std::string& path) : library(path.c_str()) {}

  template <typename... Arguments>
  auto find(const char* name) const -> int (*)(Arguments...) {
    return reinterpret_cast<int (*)(Arguments...)>(library.require(name));
  }

  void check(int result) const {
    if (result == 0) return;
    take_last_error();
    fail(Errc::device, "cannot wait for the array's stream: HIP error {}. An earlier kernel may have failed.",
         result);
  }

  /// The program's next check of HIP's last error must not find that a query was not ready.
  [[nodiscard]] bool ready(int result) const {
    result == hip_not_ready ? void(take_last_error()) : check(result);
    return result == 0;
  }

  Library library;
  int (*take_last_error)() = find<>("hipGetLastError");
  int (*get_device)(int*) = find<int*>("hipGetDevice");
  int (*set_device)(int) = find<int>("hipSetDevice");
  int (*synchronize_device)() = find<>("hipDeviceSynchronize");
  int (*exchange_capture_mode)(int*) = find<int*>("hipThreadExchangeStreamCaptureMode");
  int (*is_capturing)(void*, int*) = find<void*, int*>("hipStreamIsCapturing");
  int (*synchronize_stream)(void*) = find<void*>("hipStreamSynchronize");
  int (*create_event)(void**, unsigned) = find<void**, unsigned>("hipEventCreateWithFlags");
  int (*record_event)(void*, void*) = find<void*, void*>("hipEventRecord");
  int (*query_event)(void*) = find<void*>("hipEventQuery");
  int (*destroy_event)(void*) = find<void*>("hipEventDestroy");
};

const Hip& loaded_hip() {
  static std::mutex mutex;
  static const Hip* hip = nullptr;
  const std::lock_guard lock(mutex);
  if (hip != nullptr) return *hip;
  const std::string path = Library::path_of_loaded("libamdhip64");
  if (path.empty()) {
    fail(Errc::unsupported,
         "cannot wait for the stream of a ROCm array, since the program has not loaded HIP. Synchronise the "
         "stream yourself, and in Python open the endpoint with synchronize=False.");
  }
  return *(hip = new Hip(path));
}

/// Makes a device current, and keeps our calls from spoiling a graph capture of the program's.
class OnDevice {
 public:
  OnDevice(const Hip& hip, int device) : hip_(hip) {
    hip.check(hip.get_device(&before_));
    hip.check(hip.set_device(device));
    hip.exchange_capture_mode(&capture_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    hip_.exchange_capture_mode(&capture_);
    hip_.set_device(before_);
  }

 private:
  const Hip& hip_;
  int before_ = 0;
  int capture_ = hip_capture_mode_relaxed;
};

class HipEvent final : public StreamMark {
 public:
  HipEvent(const Hip& hip, int device) : hip_(hip), device_(device) {
    hip.check(hip.create_event(&event_, hip_event_disable_timing));
  }
  ~HipEvent() override { hip_.destroy_event(event_); }

  /// False if the stream is another device's.
  bool record(void* stream) { return hip_.record_event(event_, stream) == 0; }
  bool passed() override {
    const OnDevice scope(hip_, device_);
    return hip_.ready(hip_.query_event(event_));
  }

 private:
  const Hip& hip_;
  int device_;
  void* event_ = nullptr;
};

}  // namespace

std::unique_ptr<StreamMark> mark_hip_stream(int device, std::uintptr_t handle) {
  const Hip& hip = loaded_hip();
  const OnDevice scope(hip, device);
  if (handle != every_stream) {
    void* stream = std::bit_cast<void*>(handle);
    int capturing = 0;
    hip.check(hip.is_capturing(stream, &capturing));
    if (capturing != 0) fail_as_capturing();
    auto event = std::make_unique<HipEvent>(hip, device);
    if (event->record(stream)) return event;
    hip.take_last_error();
    hip.check(hip.synchronize_stream(stream));
  }
  hip.check(hip.synchronize_device());
  return nullptr;
}

}  // namespace sennit::memory::rocm
