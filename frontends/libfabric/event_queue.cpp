#include "libfabric/event_queue.hpp"

namespace sennit::provider {
namespace {

ssize_t read_within(fid_eq* queue, std::uint32_t* event, void* buffer, std::size_t size, int timeout_ms,
                    std::uint64_t flags) {
  return boundary([&] { return EventQueue::of(queue).read(event, buffer, size, timeout_ms, flags); });
}

fi_ops_eq event_operations{
    .size = sizeof(fi_ops_eq),
    .read = [](fid_eq* queue, std::uint32_t* event, void* buffer, std::size_t size,
               std::uint64_t flags) { return read_within(queue, event, buffer, size, 0, flags); },
    .readerr = [](fid_eq*, fi_eq_err_entry*, std::uint64_t) -> ssize_t { return -FI_EAGAIN; },
    .write =
        [](fid_eq* queue, std::uint32_t event, const void* buffer, std::size_t size, std::uint64_t) {
          return boundary([&] {
            return EventQueue::of(queue).write(event, {static_cast<const std::byte*>(buffer), size});
          });
        },
    .sread = read_within,
    .strerror = [](fid_eq*, int error, const void* data, char* buffer,
                   std::size_t size) { return explain(error, data, buffer, size); },
};

}  // namespace

EventQueue::EventQueue(Fabric& fabric, const fi_eq_attr& attributes, void* context)
    : Object(FI_CLASS_EQ, context), fabric_(fabric), waitable_(attributes.wait_obj, true) {
  ops = &event_operations;
}

bool EventQueue::empty() {
  const std::lock_guard lock(mutex_);
  return events_.empty();
}

ssize_t EventQueue::read(std::uint32_t* event, void* buffer, std::size_t size, int timeout_ms,
                         std::uint64_t flags) {
  ssize_t result = -FI_EAGAIN;
  waitable_.set.wait(Waitable::deadline_after(timeout_ms), [&] {
    const std::lock_guard lock(mutex_);
    if (result != -FI_EAGAIN || events_.empty()) return result != -FI_EAGAIN;
    const auto& [number, bytes] = events_.front();
    result = size < bytes.size() ? -FI_ETOOSMALL : std::ssize(bytes);
    if (result < 0) return true;
    if (event != nullptr) *event = number;
    copy_bytes(buffer, bytes.data(), bytes.size());
    if ((flags & FI_PEEK) == 0) events_.pop_front();
    return true;
  });
  return result;
}

ssize_t EventQueue::write(std::uint32_t event, Bytes bytes) {
  const std::lock_guard lock(mutex_);
  events_.emplace_back(event, std::vector(bytes.begin(), bytes.end()));
  waitable_.set.interrupt();
  return std::ssize(bytes);
}

}  // namespace sennit::provider
