// How long the owner of memory waits for a copy that a peer has announced.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "os/descriptor.hpp"
#include "os/process.hpp"
#include "transport/shm/attach.hpp"

namespace sennit::transport::shm {
namespace {

using namespace std::chrono_literals;

constexpr int no_socket = -1;

/// A thread that has announced a copy, which lasts as long as `work`.
class Visitor {
 public:
  explicit Visitor(const std::function<void()>& work)
      : thread_([this, work] {
          id_.set_value(os::this_thread());
          work();
          copying = false;
        }) {}

  void await() {
    await_copy(
        getpid(), id_.get_future().get(), no_socket, [&] { return copying.load(); }, 10ms);
  }

  std::atomic<bool> copying = true;

 private:
  std::promise<pid_t> id_;
  std::jthread thread_;
};

TEST(AwaitCopy, EndsForAThreadThatSleepsOrSpinsOutsideTheCopy) {
  for (const bool sleeps : {true, false}) {
    std::atomic<bool> held = true;
    Visitor visitor([&] {
      while (held) {
        if (sleeps) std::this_thread::sleep_for(20ms);
      }
    });
    visitor.await();
    EXPECT_TRUE(visitor.copying);
    held = false;
  }
}

TEST(AwaitCopy, OutlastsItsPatienceForACopyThatWaitsForAPage) {
  const os::Descriptor faults =
      os::Descriptor::try_open([] { return static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC)); });
  uffdio_api api{.api = UFFD_API};
  if (!faults || ioctl(faults.get(), UFFDIO_API, &api) != 0)
    GTEST_SKIP() << "this user may not hold up page faults";
  void* source = mmap(nullptr, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  uffdio_register held{{reinterpret_cast<std::uintptr_t>(source), page}, UFFDIO_REGISTER_MODE_MISSING};
  ASSERT_EQ(ioctl(faults.get(), UFFDIO_REGISTER, &held), 0);

  char target = 'x';
  Visitor visitor([&] {
    const iovec remote{&target, 1};
    os::write_process(getpid(), {source, 1}, &remote);
  });
  uffd_msg fault{};
  ASSERT_GT(read(faults.get(), &fault, sizeof fault), 0);
  const std::jthread pager([&] {
    std::this_thread::sleep_for(200ms);
    ioctl(faults.get(), UFFDIO_UNREGISTER, &held.range);
  });
  visitor.await();
  EXPECT_EQ(target, 0);
  munmap(source, page);
}

}  // namespace
}  // namespace sennit::transport::shm
