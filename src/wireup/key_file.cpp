#include "wireup/key_file.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/text.hpp"
#include "os/descriptor.hpp"

namespace sennit::wireup {
namespace {

constexpr std::string_view label = "sennit-key";
constexpr std::string_view version = "1";

std::string home_directory() {
  if (const char* home = std::getenv("HOME"); home != nullptr && *home != 0) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> room{};
  if (getpwuid_r(geteuid(), &entry, room.data(), room.size(), &found) != 0 || found == nullptr) {
    fail(Errc::system, "this user has no home directory for the key file. Set FI_SENNIT_KEY_FILE.");
  }
  return entry.pw_dir;
}

[[noreturn]] void cannot(const char* verb, const std::string& path, int number) {
  const Error error = os::system_error(fmt::format("{} the key file {}", verb, path), number);
  fail(error.code(), "{}. FI_SENNIT_KEY_FILE names another place.", error.what());
}

/// The file appears whole or not at all, and of several processes that make it at once, one wins.
void create(const std::string& path) {
  for (std::size_t slash = path.find('/', 1); slash != std::string::npos; slash = path.find('/', slash + 1)) {
    mkdir(path.substr(0, slash).c_str(), S_IRWXU);
  }
  wire::Key key{};
  wire::fill_random(key);
  std::array<char, 2 * sizeof key + 1> hex{};
  sodium_bin2hex(hex.data(), hex.size(), reinterpret_cast<const unsigned char*>(key.data()), key.size());
  const std::string text = fmt::format("{} {} {}\n", label, version, hex.data());

  os::require_file_size("create the key file", text.size());
  std::string draft = path + ".XXXXXX";
  const auto file = os::Descriptor::try_open([&] { return mkostemp(draft.data(), O_CLOEXEC); });
  if (!file) cannot("create", path, errno);
  errno = ENOSPC;
  const bool made = write(file.get(), text.data(), text.size()) == std::ssize(text) &&
                    fsync(file.get()) == 0 && (::link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int number = errno;
  unlink(draft.c_str());
  if (!made) cannot("create", path, number);
}

}  // namespace

std::string key_file_path(const Settings& settings) {
  if (settings.key_file.starts_with("~/")) return home_directory() + settings.key_file.substr(1);
  if (!settings.key_file.empty()) return settings.key_file;
  const char* configuration = std::getenv("XDG_CONFIG_HOME");
  return (configuration != nullptr && *configuration == '/' ? configuration : home_directory() + "/.config") +
         "/sennit/key";
}

wire::Key parse_key(std::string_view text, const std::string& path) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const std::vector<std::string> words = split_list(text);
  if (words.size() >= 2 && words[0] == label && words[1] != version && parse_count(words[1])) {
    fail(Errc::version,
         "the key file {} has format version {}, and this Sennit reads version {}. Use the release "
         "that wrote it, or set FI_SENNIT_KEY_FILE to another file.",
         path, words[1], version);
  }
  wire::Key key{};
  if (words.size() != 3 || words[0] != label || words[1] != version || words[2].size() != 2 * key.size() ||
      sodium_hex2bin(reinterpret_cast<unsigned char*>(key.data()), key.size(), words[2].data(),
                     words[2].size(), nullptr, nullptr, nullptr) != 0) {
    fail(Errc::invalid_argument,
         "{} is not a Sennit key file. Copy it again from the other host, or remove it to "
         "have a new one made.",
         path);
  }
  return key;
}

wire::Key load_key(const Settings& settings) {
  const std::string path = key_file_path(settings);
  const auto file =
      os::Descriptor::try_open([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  struct stat status {};
  std::array<char, 512> text{};
  const ssize_t size =
      file && fstat(file.get(), &status) == 0 ? read(file.get(), text.data(), text.size()) : -1;
  if (size < 0 && errno == ENOENT) {
    fail(Errc::denied, "there is no key file {}. Copy the listener's there, or set FI_SENNIT_KEY_FILE.",
         path);
  }
  if (size < 0) cannot("read", path, errno);
  // Root may share a key with a group, as Kubernetes does with a pod's fsGroup.
  const mode_t forbidden = S_IRWXO | (status.st_uid == 0 ? S_IWGRP : S_IRWXG);
  if ((status.st_mode & forbidden) != 0) {
    fail(Errc::denied, "other users can open the key file {0}. Run: chmod {1} {0}{2}", path,
         status.st_uid == geteuid() ? 600 : 440,
         status.st_uid == 0 ? " (for a Kubernetes secret, set defaultMode: 0440 and an fsGroup)" : "");
  }
  return parse_key({text.data(), static_cast<std::size_t>(size)}, path);
}

wire::Key load_or_create_key(const Settings& settings) {
  const std::string path = key_file_path(settings);
  if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) create(path);
  return load_key(settings);
}

}  // namespace sennit::wireup
