#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/ip.hpp"
#include "os/poller.hpp"

namespace sennit::os {

/// Looks host names up without blocking. The C library's call cannot be interrupted, so each look-up has a
/// thread, which nobody waits for.
class Resolver {
 public:
  struct Answer {
    std::vector<Ip> ips;
    std::optional<Error> failure;
  };

  class Lookup {
   public:
    explicit Lookup(const Signal& signal) : signal_(&signal) {}

    /// Null until it has ended.
    [[nodiscard]] const Answer* answer() const;
    void run(const std::string& name) noexcept;
    /// The signal is not raised any more.
    void abandon();

   private:
    mutable std::mutex mutex_;
    std::optional<Answer> answer_;
    const Signal* signal_;
  };

  /// The signal is raised when a look-up ends.
  explicit Resolver(const Signal& signal) : signal_(signal) {}
  Resolver(const Resolver&) = delete;
  Resolver& operator=(const Resolver&) = delete;
  ~Resolver();

  /// Starts a look-up, or joins the one that is running for that name. Null while too many are running.
  std::shared_ptr<const Lookup> look_up(const std::string& name);

 private:
  const Signal& signal_;
  std::map<std::string, std::shared_ptr<Lookup>> running_;
};

}  // namespace sennit::os
