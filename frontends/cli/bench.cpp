// `sennit bench`: its options, the second process, and the report.
#include "cli/bench.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "cli/command.hpp"

namespace sennit::cli {
namespace {

using bench::Case;
using bench::Test;

constexpr int bench_format = 1;
constexpr std::uint64_t most_bytes = std::uint64_t{1} << 40;

struct BenchArguments {
  std::string address;
  bool serve = false;
  std::string listen;
  std::string tests = "latency,rate,bandwidth,read,write,scatter";
  std::string sizes;
  std::uint64_t blocks = 16384;
  std::string duration = "300ms";
  std::string link;
  bool json = false;
};

/// In the order of Test.
const std::vector<std::string>& test_names() {
  static const std::vector<std::string> names{"latency", "rate", "bandwidth", "read", "write", "scatter"};
  return names;
}

const std::string& test_name(Test test) { return test_names().at(static_cast<std::size_t>(test)); }

std::vector<std::uint64_t> sizes_for(Test test, const BenchArguments& arguments) {
  std::vector<std::uint64_t> sizes;
  for (const std::string& word : split_list(arguments.sizes)) {
    const auto size = parse_size(word);
    if (!size || *size == 0 || *size > most_bytes)
      fail(Errc::invalid_argument, "'{}' is not a size. --sizes takes a list such as 8,64k,4M.", word);
    sizes.push_back(*size);
  }
  if (!sizes.empty()) return sizes;
  if (test == Test::latency) return {8, 4 * KiB, 64 * KiB};
  if (test == Test::rate) return {8};
  if (test == Test::bandwidth) return {64 * KiB, 4 * MiB};
  return {test == Test::scatter ? 8 * KiB : 4 * MiB};
}

std::vector<Case> cases_of(const BenchArguments& arguments) {
  std::vector<Case> cases;
  for (const std::string& word : split_list(lowercase(arguments.tests))) {
    const auto found = std::ranges::find(test_names(), word);
    if (found == test_names().end()) {
      fail(Errc::invalid_argument, "there is no test '{}'. Did you mean '{}'? The tests are {}.", word,
           nearest(word, test_names()), join(test_names(), ", "));
    }
    const auto test = static_cast<Test>(found - test_names().begin());
    const std::uint64_t blocks = test == Test::scatter ? arguments.blocks : 1;
    for (const std::uint64_t size : sizes_for(test, arguments)) {
      if (blocks == 0 || blocks > most_bytes / size)
        fail(Errc::invalid_argument, "--blocks takes a number from 1 to {}", most_bytes / size);
      const auto memory = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
      if (size * blocks > memory / 3) {
        fail(Errc::invalid_argument,
             "{} is too much for this host's {} MiB of memory. Lower --sizes or --blocks.",
             format_size(size * blocks), memory / MiB);
      }
      cases.push_back({test, size, blocks});
      if (test >= Test::read) cases.push_back({test, size, blocks, true});
    }
  }
  if (cases.empty())
    fail(Errc::invalid_argument, "--tests is empty. The tests are {}.", join(test_names(), ", "));
  return cases;
}

Endpoint open_for_bench(const BenchArguments& arguments) {
  Options options{.listen = arguments.listen};
  if (!arguments.link.empty()) options.settings.emplace_back("links", arguments.link);
  return Endpoint::open(options).value();
}

/// The other end on this host. It starts before this process has an endpoint, and so any thread.
class LocalServer {
 public:
  explicit LocalServer(const BenchArguments& arguments) {
    std::array<int, 2> ends{};
    const pid_t parent = getpid();
    if (pipe(ends.data()) != 0 || (process_ = fork()) < 0)
      fail(Errc::system, "cannot start a second process: {}", std::generic_category().message(errno));
    if (process_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      _exit(getppid() == parent ? run(arguments, ends[1]) : exit_failure);
    }
    close(ends[1]);
    std::array<char, 512> text{};
    address_.assign(text.data(), std::max<ssize_t>(0, read(ends[0], text.data(), text.size())));
    close(ends[0]);
  }
  LocalServer(const LocalServer&) = delete;
  LocalServer& operator=(const LocalServer&) = delete;
  ~LocalServer() {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }

  /// Empty if it could not open an endpoint.
  [[nodiscard]] const std::string& address() const { return address_; }

 private:
  static int run(const BenchArguments& arguments, int pipe) {
    bool opened = false;
    try {
      const Endpoint endpoint = open_for_bench(arguments);
      const std::string address = endpoint.address();
      opened = write(pipe, address.data(), address.size()) > 0;
      if (opened) bench::serve(endpoint);
      return 0;
    } catch (...) {
      // The parent opens the same endpoint, so it has that error too.
      if (opened) print_line(fmt::format("the second process failed: {}", current_error().what()));
      return exit_failure;
    }
  }

  pid_t process_ = -1;
  std::string address_;
};

int serve(const BenchArguments& arguments) {
  const Endpoint endpoint = open_for_bench(arguments);
  fmt::print("Waiting for one client. On the other host, run:\nsennit bench {}\n", endpoint.address());
  (void)std::fflush(stdout);
  bench::serve(endpoint);
  return 0;
}

std::string label_of(const Case& chosen) {
  const std::string size = format_size(chosen.size);
  return fmt::format("{:<11}{:<18}{:<10}", test_name(chosen.test),
                     chosen.test == Test::scatter ? fmt::format("{} x {}", chosen.blocks, size) : size,
                     chosen.allocated ? "allocate" : "ordinary");
}

int run_bench(const BenchArguments& arguments) {
  if (arguments.serve || !arguments.listen.empty()) {
    if (!arguments.address.empty())
      fail(Errc::invalid_argument,
           "give an address to the client only, and --serve or --listen to the server only");
    return serve(arguments);
  }
  const std::vector<Case> cases = cases_of(arguments);
  const auto duration = parse_duration(arguments.duration);
  if (!duration || duration->count() == 0 || *duration > std::chrono::hours(24))
    fail(Errc::invalid_argument, "'{}' is not a duration. --time takes one such as 500ms or 2s.",
         arguments.duration);

  std::optional<LocalServer> local;
  if (arguments.address.empty()) local.emplace(arguments);
  const Endpoint endpoint = open_for_bench(arguments);
  if (local && local->address().empty()) fail(Errc::system, "the second process could not open an endpoint");
  const Peer server = endpoint.connect(local ? local->address() : arguments.address).value();
  const Path path = server.path();
  if (!arguments.json) {
    fmt::print("Link {}: {}\n\n{:<11}{:<18}{:<10}{:>14}{:>14}{:>9}\n", path.link, path.reason, "test", "size",
               "memory", "microseconds", "per second", "GB/s");
  }
  nlohmann::ordered_json results = nlohmann::ordered_json::array();
  // The table grows a row at a time, which is progress enough where it goes to a file.
  const bool on_terminal = isatty(STDERR_FILENO) == 1;
  for (const Case& chosen : cases) {
    (void)std::fflush(stdout);
    if (on_terminal || arguments.json)
      fmt::print(stderr, "[{}/{}] {}{}", results.size() + 1, cases.size(), label_of(chosen),
                 on_terminal ? "\r" : "\n");
    const bench::Measurement measured = bench::measure(server, chosen, *duration, local.has_value());
    if (on_terminal) fmt::print(stderr, "\033[K");
    const double gigabytes = static_cast<double>(chosen.size * chosen.blocks) / measured.seconds / 1e9;
    results.push_back({{"test", test_name(chosen.test)},
                       {"size", chosen.size},
                       {"blocks", chosen.blocks},
                       {"memory", chosen.allocated ? "allocate" : "ordinary"},
                       {"operations", measured.operations},
                       {"microseconds", measured.seconds * 1e6},
                       {"mean_microseconds", measured.mean_seconds * 1e6},
                       {"per_second", 1 / measured.seconds},
                       {"gigabytes_per_second", gigabytes}});
    if (!arguments.json)
      fmt::print("{}{:>14.3f}{:>14.0f}{:>9.2f}\n", label_of(chosen), measured.seconds * 1e6,
                 1 / measured.seconds, gigabytes);
  }
  bench::dismiss(server);
  if (arguments.json) {
    const nlohmann::ordered_json report{{"format", bench_format},
                                        {"version", SENNIT_VERSION},
                                        {"link", path.link},
                                        {"reason", path.reason},
                                        {"results", results}};
    fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  }
  return 0;
}

}  // namespace

void define_bench(Command& command) {
  const auto arguments = std::make_shared<BenchArguments>();
  command.option("address", arguments->address,
                 "A server's address or HOST:PORT; without it, both ends run here");
  command.flag("--serve", arguments->serve, "Be the server for one client, and print the address to give it");
  command.option("--listen", arguments->listen,
                 "Serve on this PORT or HOST:PORT; both hosts need the same key file");
  command.option("--tests", arguments->tests, "Which tests to run");
  command.option("--sizes", arguments->sizes, "Sizes for every test instead of its own, such as 8,64k,4M");
  command.option("--blocks", arguments->blocks, "How many blocks scatter reads");
  command.option("--time", arguments->duration, "How long to measure each row");
  command.option("--link", arguments->link, "Use only this link: shm, ofi or tcp");
  command.flag("--json", arguments->json, "Print the results as JSON");
  command.footer(
      "Latency is half a round trip. Rate and bandwidth stream messages, 64 at a time. Read, write and "
      "scatter\n"
      "make one transfer at a time, with ordinary memory and with memory from allocate() at the far end.\n"
      "\n"
      "Examples:\n"
      "  sennit bench\n"
      "  sennit bench --link tcp --tests latency --sizes 8,1k,1M\n"
      "  sennit bench --serve      (then, on the other host, the command that it prints)");
  command.action([arguments] { return run_bench(*arguments); });
}

}  // namespace sennit::cli
