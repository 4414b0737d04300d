#include "libfabric/completion_queue.hpp"

#include <algorithm>

#include "libfabric/limits.hpp"

namespace sennit::provider {
namespace {

/// Moves entries up to the first failure.
template <typename Entry>
std::size_t take(Completions& completions, Entry* entries, std::size_t count, fi_addr_t* sources) {
  count = std::min(count, completions.size());
  for (std::size_t i = 0; i < count; ++i) {
    const Completions::Entry& next = completions.front();
    if (next.failed) [[unlikely]]
      return i;
    // Each format is a prefix of the next. Wider loads would wait for the stores that have just filled it.
    for (std::size_t at = 0; at < sizeof(Entry); at += sizeof(std::uint64_t)) {
      store(reinterpret_cast<std::byte*>(&entries[i]) + at,
            load<std::uint64_t>(bytes_of(next.fields).data() + at));
    }
    if (sources != nullptr) sources[i] = next.source;
    completions.pop();
  }
  return count;
}

ssize_t read_within(fid_cq* queue, void* buffer, std::size_t count, fi_addr_t* sources,
                    const void* /*condition*/, int timeout_ms) {
  return boundary([&] { return CompletionQueue::of(queue).read_within(buffer, count, sources, timeout_ms); });
}

template <typename Entry>
fi_ops_cq queue_operations{
    .size = sizeof(fi_ops_cq),
    .read =
        [](fid_cq* queue, void* buffer, std::size_t count) {
          return boundary([&] { return CompletionQueue::of(queue).read<Entry>(buffer, count, nullptr); });
        },
    .readfrom =
        [](fid_cq* queue, void* buffer, std::size_t count, fi_addr_t* sources) {
          return boundary([&] { return CompletionQueue::of(queue).read<Entry>(buffer, count, sources); });
        },
    .readerr =
        [](fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t /*flags*/) {
          return boundary([&] { return CompletionQueue::of(queue).read_error(entry); });
        },
    .sread = [](fid_cq* queue, void* buffer, std::size_t count, const void* condition,
                int timeout_ms) { return read_within(queue, buffer, count, nullptr, condition, timeout_ms); },
    .sreadfrom = read_within,
    .signal =
        [](fid_cq* queue) {
          CompletionQueue::of(queue).signal();
          return 0;
        },
    .strerror = [](fid_cq*, int error, const void* data, char* buffer,
                   std::size_t size) { return explain(error, data, buffer, size); },
};

fi_ops_cq* operations_for(fi_cq_format& format) {
  if (format == FI_CQ_FORMAT_UNSPEC) format = FI_CQ_FORMAT_CONTEXT;
  switch (format) {
    case FI_CQ_FORMAT_CONTEXT:
      return &queue_operations<fi_cq_entry>;
    case FI_CQ_FORMAT_MSG:
      return &queue_operations<fi_cq_msg_entry>;
    case FI_CQ_FORMAT_DATA:
      return &queue_operations<fi_cq_data_entry>;
    case FI_CQ_FORMAT_TAGGED:
      return &queue_operations<fi_cq_tagged_entry>;
    default:
      fail(Errc::invalid_argument, "{} is no completion format", static_cast<int>(format));
  }
}

}  // namespace

[[gnu::noinline]] void Completions::grow() {
  std::vector<Entry> larger(std::max<std::size_t>(128, 2 * entries_.size()));
  for (std::size_t i = begin_; i != end_; ++i) larger[i & (larger.size() - 1)] = entries_[i & mask_];
  entries_ = std::move(larger);
  mask_ = entries_.size() - 1;
}

CompletionQueue::CompletionQueue(Domain& domain, fi_cq_attr& attributes, void* context)
    : Object(FI_CLASS_CQ, context), waitable_(attributes.wait_obj, domain.thread_safe()), domain_(domain) {
  if ((attributes.flags & ~FI_AFFINITY) != 0)
    fail(Errc::invalid_argument, "a completion queue takes no such flags");
  ops = operations_for(attributes.format);
}

template <typename Use>
auto CompletionQueue::with(const Source& source, Use&& use) {
  if (source.worker == nullptr) [[unlikely]]
    return use(*source.completions);
  const runtime::Worker::Entry entry(*source.worker);
  return use(*source.completions);
}

Completions& CompletionQueue::attach(runtime::Worker& worker) {
  waitable_.set.add(worker);
  const auto lock = waitable_.set.lock();
  std::erase_if(sources_, [](const Source& source) {
    return source.worker == nullptr && source.completions->size() == 0;
  });
  next_ = 0;
  const auto found = std::ranges::find(sources_, &worker, &Source::worker);
  if (found != sources_.end()) return *found->completions;
  return *sources_.emplace_back(Source{&worker, std::make_unique<Completions>()}).completions;
}

void CompletionQueue::detach(runtime::Worker& worker) {
  waitable_.set.remove(worker);
  const auto lock = waitable_.set.lock();
  for (Source& source : sources_) {
    if (source.worker == &worker) source.worker = nullptr;
  }
}

template <typename Entry>
[[gnu::flatten]] ssize_t CompletionQueue::read(void* buffer, std::size_t count, fi_addr_t* sources) {
  std::size_t taken = 0;
  bool worked = false;
  bool blocked = false;
  const auto look = [&] {
    const auto lock = waitable_.set.lock();
    for (std::size_t left = sources_.size(); left > 0; --left) {
      const Source& source = sources_[next_];
      next_ = next_ + 1 == sources_.size() ? 0 : next_ + 1;
      blocked |= with(source, [&](Completions& completions) {
        // A program that lags behind its queue takes in nothing more until it has caught up.
        if (source.worker != nullptr && (completions.size() < count || count == 0)) {
          worked |= source.worker->progress_towards([&] {
            return completions.size() > 0 || count == 0 || sources_.size() > 1 ||
                   waitable_.set.yield_policy.crowded();
          });
        }
        if (completions.size() == 0) return false;
        taken += take(completions, static_cast<Entry*>(buffer) + taken, count - taken,
                      sources == nullptr ? nullptr : sources + taken);
        return completions.size() > 0 && completions.front().failed;
      });
      if (taken == count && count > 0) break;
    }
  };
  look();
  // A caller that yields by itself would otherwise give the core away twice for each look.
  if (waitable_.set.yield_policy.after_poll(worked || taken > 0)) [[unlikely]]
    look();
  if (taken > 0) return static_cast<ssize_t>(taken);
  if (blocked) return at_error_;
  return count == 0 && has_entries() ? 0 : -FI_EAGAIN;
}

[[gnu::noinline]] bool CompletionQueue::has_entries() {
  const auto lock = waitable_.set.lock();
  return std::ranges::any_of(sources_, [](const Source& source) {
    return with(source, [](const Completions& completions) { return completions.size() > 0; });
  });
}

ssize_t CompletionQueue::read_within(void* buffer, std::size_t count, fi_addr_t* sources, int timeout_ms) {
  const os::Time deadline = Waitable::deadline_after(timeout_ms);
  while (true) {
    const bool ready = waitable_.set.wait(deadline, [&] { return signalled_.load() || has_entries(); });
    // Another thread may take the entries first.
    const ssize_t result = ops->readfrom(this, buffer, count, sources);
    if (result != -FI_EAGAIN || !ready || signalled_.exchange(false)) return result;
  }
}

ssize_t CompletionQueue::read_error(fi_cq_err_entry* entry) {
  const auto lock = waitable_.set.lock();
  const auto read_from = [&](Completions& completions) {
    if (completions.size() == 0 || !completions.front().failed) return false;
    Completions::Failure& failure = completions.failures.front();
    auto& out = *reinterpret_cast<abi::ErrorEntry*>(entry);
    const std::uint32_t version = domain_->fabric->api_version;
    out.entry = completions.front().fields;
    out.overflow = failure.overflow;
    out.error = fabric_errno(failure.error);
    out.provider_error = static_cast<int>(failure.error);
    error_text_ = failure.text.substr(0, limit::error_text - 1);
    const bool sized = FI_VERSION_GE(version, FI_VERSION(1, 5));
    if (error_text_.empty()) {
      // Programs that expect a missed peek or a cancellation often pass an entry that they never initialised.
      // So their buffer is kept but not written, and the sign tells fi_cq_strerror not to read it.
      out.provider_error = -out.provider_error;
      if (!sized || out.data_size == 0) out.data = nullptr;
      if (sized) out.data_size = 0;
    } else if (sized && out.data_size > 0 && out.data != nullptr) {
      out.data_size =
          std::strlen(explain(0, error_text_.c_str(), static_cast<char*>(out.data), out.data_size)) + 1;
    } else {
      out.data = error_text_.data();
      if (sized) out.data_size = 0;
    }
    if (FI_VERSION_GE(version, abi::error_entry_has_source)) {
      store(reinterpret_cast<std::byte*>(entry) + sizeof out, completions.front().source);
    }
    completions.failures.pop_front();
    completions.pop();
    return true;
  };
  return std::ranges::any_of(sources_, [&](const Source& source) { return with(source, read_from); })
             ? 1
             : -FI_EAGAIN;
}

void CompletionQueue::signal() {
  signalled_.store(true);
  waitable_.set.interrupt();
}

int CompletionQueue::try_wait() {
  return waitable_.set.try_arm() && !has_entries() && !signalled_.exchange(false) ? 0 : -FI_EAGAIN;
}

}  // namespace sennit::provider
