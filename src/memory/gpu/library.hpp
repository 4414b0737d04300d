#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

namespace sennit::memory {

/// A vendor's shared library. It is never unloaded, since its threads and exit handlers outlive any user.
class Library {
 public:
  /// Throws, with the loader's reason, if it cannot be loaded.
  explicit Library(const char* name);

  static bool loaded(const char* name);
  /// The path of a loaded library whose file's name starts so; empty if there is none.
  static std::string path_of_loaded(std::string_view prefix);
  /// Grows whenever this process loads a library. It makes no system call.
  static std::uint64_t loads();

  /// Null if this release of the library lacks it.
  [[nodiscard]] void* find(const char* symbol) const;
  [[nodiscard]] void* require(const char* symbol) const;

 private:
  std::string name_;
  void* handle_;
};

bool any_file_exists(std::initializer_list<const char*> paths);

/// Keeps Sennit's own code in memory for good, for when a vendor's library holds a pointer into it.
void stay_loaded();

}  // namespace sennit::memory

// The argument is expanded first, so a name that the vendor's header maps to a newer one (cuMemAlloc to
// cuMemAlloc_v2) finds the symbol whose signature we compiled against.
#define SENNIT_SYMBOL_TEXT(symbol) #symbol
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a member's name.
#define SENNIT_REQUIRED(symbol) \
  decltype(&::symbol) symbol =  \
      reinterpret_cast<decltype(&::symbol)>(library.require(SENNIT_SYMBOL_TEXT(symbol)))
#define SENNIT_OPTIONAL(symbol) \
  decltype(&::symbol) symbol = reinterpret_cast<decltype(&::symbol)>(library.find(SENNIT_SYMBOL_TEXT(symbol)))
// NOLINTEND(bugprone-macro-parentheses)
