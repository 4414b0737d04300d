#pragma once

#include <deque>
#include <string>

#include "libfabric/domain.hpp"
#include "libfabric/waitable.hpp"

namespace sennit::provider {

/// One endpoint's completions for one queue. It lives under that endpoint's lock, so it needs no lock, and it
/// grows, so it drops nothing.
class Completions {
 public:
  struct alignas(cache_line) Entry {
    fi_cq_tagged_entry fields;
    fi_addr_t source;
    bool failed;  ///< The rest is next in `failures`.
  };

  struct Failure {
    Errc error;
    std::size_t overflow;
    std::string text;
  };

  [[nodiscard]] std::size_t size() const { return end_ - begin_; }
  [[nodiscard]] const Entry& front() const { return entries_[begin_ & mask_]; }
  void pop() { ++begin_; }

  Entry& push() {
    if (size() == entries_.size()) [[unlikely]]
      grow();
    return entries_[end_++ & mask_];
  }

  std::deque<Failure> failures;

 private:
  void grow();

  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t mask_ = 0;
  std::vector<Entry> entries_;
};

class CompletionQueue final : public Object<CompletionQueue, fid_cq> {
 public:
  CompletionQueue(Domain& domain, fi_cq_attr& attributes, void* context);

  int control(int command, void* argument) { return waitable_.control(command, argument); }

  /// Where that worker's completions go. They stay readable after it has been detached.
  Completions& attach(runtime::Worker& worker);
  void detach(runtime::Worker& worker);
  /// From here on, a read that meets an error entry gives -FI_EIO in place of -FI_EAVAIL.
  void fail_reads_at_errors() { at_error_ = -FI_EIO; }

  /// `Entry` is the struct of the queue's format.
  template <typename Entry>
  ssize_t read(void* buffer, std::size_t count, fi_addr_t* sources);
  ssize_t read_within(void* buffer, std::size_t count, fi_addr_t* sources, int timeout_ms);
  ssize_t read_error(fi_cq_err_entry* entry);
  void signal();
  int try_wait();

 private:
  struct Source {
    runtime::Worker* worker;
    std::unique_ptr<Completions> completions;
  };

  /// Calls `use` under the lock that guards the source.
  template <typename Use>
  static auto with(const Source& source, Use&& use);
  bool has_entries();

  std::vector<Source> sources_;
  Waitable waitable_;
  std::size_t next_ = 0;  ///< Sources take turns to be first.
  ssize_t at_error_ = -FI_EAVAIL;
  const Use<Domain> domain_;
  std::atomic<bool> signalled_{false};
  std::string error_text_;  ///< Lent to the program until it reads the next error.
};

}  // namespace sennit::provider
