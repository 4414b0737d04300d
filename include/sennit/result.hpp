#pragma once

#include <utility>
#include <variant>

#include "sennit/error.hpp"

namespace sennit {

/// A value, or the Error that stands in its place. Only asking for a value that is not there throws.
template <typename Value>
class [[nodiscard]] Result {
 public:
  Result(Value&& value) noexcept : state_(std::in_place_index<0>, std::move(value)) {}
  explicit Result(std::in_place_t /*tag*/) noexcept : state_(std::in_place_index<0>) {}
  Result(const Error& error) noexcept : state_(std::in_place_index<1>, error) {}

  explicit operator bool() const noexcept { return state_.index() == 0; }
  [[nodiscard]] Errc code() const noexcept { return *this ? Errc::ok : std::get_if<1>(&state_)->code(); }
  /// Only for a result that has no value.
  [[nodiscard]] const Error& error() const { return std::get<1>(state_); }

  /// These throw the Error if there is one.
  Value& value() & { return checked(*this); }
  const Value& value() const& { return checked(*this); }  // NOLINT(modernize-use-nodiscard)
  Value value() && { return std::move(checked(*this)); }
  Value* operator->() { return &value(); }
  const Value* operator->() const { return &value(); }

 private:
  template <typename Self>
  static auto& checked(Self& self) {
    if (!self) throw Error(self.error());
    return *std::get_if<0>(&self.state_);
  }

  std::variant<Value, Error> state_;
};

}  // namespace sennit
