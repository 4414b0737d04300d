// A GPU driver does not survive a fork, so the process that runs the cases never starts one: each case runs
// in children of its own.
#pragma once

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace sennit::test::gpu {

/// One end of a socket between two children.
class Partner {
 public:
  Partner(int rank, int socket) : rank_(rank), socket_(socket) {}

  [[nodiscard]] int rank() const { return rank_; }

  void say(const std::string& text = "go") const {
    if (send(socket_, text.data(), text.size(), MSG_NOSIGNAL) < 0)
      throw std::runtime_error("the partner has gone");
  }

  /// Calls `meanwhile`, if there is one, until the partner has spoken or gone.
  void wait(const std::function<void()>& meanwhile = {}) const {
    // A recv that does not block can report the end of a packet socket while its last message is queued.
    for (pollfd ready{socket_, POLLIN, 0}; poll(&ready, 1, meanwhile ? 0 : -1) != 1;) {
      if (meanwhile) meanwhile();
    }
  }

  std::string hear(const std::function<void()>& meanwhile = {}) const {
    wait(meanwhile);
    std::string text(4096, '\0');
    const ssize_t size = recv(socket_, text.data(), text.size(), 0);
    if (size <= 0) throw std::runtime_error("the partner has gone");
    return text.substr(0, static_cast<std::size_t>(size));
  }

 private:
  int rank_;
  int socket_;
};

/// Runs `body` in one or two children, and returns the exit status of the first that does not exit with 0.
/// One that a signal ends, which includes taking more than `seconds`, counts as 128 plus the signal.
inline int run_children(int count, unsigned seconds, const std::function<int(const Partner&)>& body) {
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0)
    throw std::runtime_error("socketpair");
  (void)std::fflush(nullptr);
  std::vector<pid_t> children;
  children.reserve(2);
  for (int rank = 0; rank < count; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw std::runtime_error("fork");
    if (child == 0) {
      close(sockets[1 - rank]);
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      (void)std::signal(SIGSEGV,
                        SIG_DFL);  // Some of libfabric's providers install a handler that exits instead.
      alarm(seconds);
      int status = 1;
      try {
        status = body({rank, sockets[rank]});
      } catch (const std::exception& error) {
        (void)std::fprintf(stderr, "child %d: %s\n", rank, error.what());
      }
      (void)std::fflush(nullptr);
      _exit(status);
    }
    children.push_back(child);
  }
  close(sockets[0]);
  close(sockets[1]);
  int result = 0;
  while (!children.empty()) {
    int status = 0;
    const pid_t ended = wait(&status);
    if (ended < 0 && errno != EINTR) throw std::runtime_error("wait");
    if (std::erase(children, ended) == 0) continue;
    if (result == 0) result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    // The partner of one that has crashed would only wait for it.
    if (!WIFEXITED(status) && !children.empty()) kill(children.front(), SIGKILL);
  }
  return result;
}

}  // namespace sennit::test::gpu
