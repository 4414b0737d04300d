// A notification on its way between agents: the sender's name and then the bytes, tagged with the length of
// the name. An endpoint's own name cannot serve, since an agent's may be longer.
#pragma once

#include <sennit/sennit.h>

#include <algorithm>
#include <string_view>

#include "nixl/abi.hpp"

namespace sennit::nixl {

class Notice {
 public:
  Notice(const std::string& agent, const std::string& bytes)
      : text_(agent + bytes), notice_{text_.data(), text_.size(), agent.size()} {}
  Notice(const Notice&) = delete;
  Notice& operator=(const Notice&) = delete;

  [[nodiscard]] const sennit_notice* get() const { return &notice_; }

  static Notifications::value_type read(const sennit_notice& notice) {
    const std::string_view text(static_cast<const char*>(notice.bytes), notice.size);
    const std::size_t name_size = std::min<std::size_t>(notice.tag, text.size());
    return {std::string(text.substr(0, name_size)), std::string(text.substr(name_size))};
  }

 private:
  std::string text_;
  sennit_notice notice_;
};

}  // namespace sennit::nixl
