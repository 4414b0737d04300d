// Finding a vendor's back end, doing without one, and numbering its GPUs.
#include <dlfcn.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>

#include <fstream>

#include "memory/gpu/device_memory.hpp"
#include "memory/gpu/dmabuf.hpp"
#include "memory/gpu/endpoint.hpp"
#include "memory/gpu/fixture.hpp"

namespace sennit::test::gpu {
namespace {

/// Runs a case in a child whose own /dev shows an NVIDIA GPU. Its endpoint opens with no driver to be found.
void before_the_driver_is_loaded(const std::function<void(Endpoint&)>& body) {
  NEEDS_THE_DOUBLE();
  if (!built_with(Kind::cuda)) GTEST_SKIP();
  if (run_children(1, 120, [](const Partner&) { return dlopen("libcuda.so.1", RTLD_NOW) != nullptr; }) != 0)
    GTEST_SKIP() << "this host has a real driver";
  in_children(1, {}, [&](const Partner&) {
    ASSERT_EQ(unshare(CLONE_NEWNS), 0);
    ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    ASSERT_EQ(mount("tmpfs", "/dev", "tmpfs", 0, nullptr), 0);
    ASSERT_TRUE(std::ofstream("/dev/nvidiactl"));
    Endpoint endpoint({});
    endpoint.meet(endpoint.address());
    ASSERT_FALSE(memory::available(Kind::cuda));
    body(endpoint);
  });
}

void pass_to_itself(Endpoint& endpoint, Kind kind, std::size_t size) {
  const Memory from(kind, size);
  const Memory to(kind, size);
  from.fill(1, size);
  const Ticket received = endpoint.receive({to.data(), size});
  endpoint.complete(endpoint.send({from.data(), size}));
  endpoint.complete(received);
  EXPECT_TRUE(to.holds(1, size));
}

TEST(Backend, IsLoadedWhenTheProgramBringsTheDriverLate) {
  before_the_driver_is_loaded([](Endpoint& endpoint) {
    pass_to_itself(endpoint, Kind::host, 64);
    start(Kind::cuda);
    for (const std::size_t size : {std::size_t{64}, MiB}) pass_to_itself(endpoint, Kind::cuda, size);
  });
}

/// Memory as the processor sees that of a GPU.
std::byte* unreadable() {
  return static_cast<std::byte*>(mmap(nullptr, MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

void expect_refusals(Endpoint& endpoint, std::byte* device, const char* cause) {
  EXPECT_THROW(endpoint.expose(device, MiB), Error);
  for (const std::size_t size : {std::size_t{64}, MiB}) {
    const Outcome sent = endpoint.wait(endpoint.send({device, size}));
    EXPECT_EQ(sent.error, Errc::unsupported);
    EXPECT_TRUE(mentions(sent.reason, cause));
    const Memory host(Kind::host, size);
    EXPECT_EQ(endpoint.wait(endpoint.receive({host.data(), size})).error, Errc::unsupported);

    const Ticket received = endpoint.receive({device, size});
    const Ticket offered = endpoint.send({host.data(), size});
    EXPECT_EQ(endpoint.wait(received).error, Errc::unsupported);
    endpoint.wait(offered);
    pass_to_itself(endpoint, Kind::host, size);
  }
}

TEST(Backend, ThatIsMissingMakesDeviceMemoryAnErrorThatSaysWhy) {
  before_the_driver_is_loaded([](Endpoint& endpoint) {
    expect_refusals(endpoint, unreadable(), "cannot load libcuda.so.1");
    void* driver = load_double("outdated/libcuda.so.1");
    ASSERT_NE(driver, nullptr);
    auto* device = reinterpret_cast<std::byte* (*)(std::size_t)>(dlsym(driver, "gpu_double_allocate"))(MiB);
    expect_refusals(endpoint, device, "Install a newer GPU driver");
  });
}

TEST(Backend, RefusesMemoryThatItsDriverDoesNotAdmitTo) {
  for (const Kind vendor : vendors()) {
    if (device_count(vendor) < 1) continue;
    alone(vendor, [&] {
      Endpoint endpoint({.links = {"shm"}});
      endpoint.meet(endpoint.address());
      expect_refusals(endpoint, unreadable(), "knows no GPU of this process");
      if (vendor != Kind::rocm || real()) return;
      // hipMemMap may take an address that was host memory a moment ago.
      std::byte* reused = unreadable();
      ASSERT_EQ(mprotect(reused, MiB, PROT_READ), 0);
      endpoint.expose(reused, MiB);
      ASSERT_EQ(mprotect(reused, MiB, PROT_NONE), 0);
      expect_refusals(endpoint, reused, "hipMemMap");
      const Memory hidden(vendor, MiB);
      set(vendor, "hidden_owner", 1);
      expect_refusals(endpoint, hidden.data(), "its GPU is visible");
    });
  }
}

TEST(Backend, IsNotAskedAboutTheHeap) {
  NEEDS_THE_DOUBLE();
  for (const Kind vendor : vendors()) {
    alone(vendor, [&] {
      memory::discover_devices();
      memory::Placement placement;
      EXPECT_FALSE(memory::locate(sbrk(4096), placement));
      EXPECT_EQ(get(vendor, "classifications"), 0);
    });
  }
}

TEST(Backend, NumbersRocmDevicesAsHipDoes) {
  NEEDS_THE_DOUBLE();
  struct Case {
    const char* hip;
    const char* cuda;
    std::vector<int> gpus;
  };
  for (const Case& given :
       {Case{"", "", {0, 1}}, Case{"1", "0", {1}}, Case{"", "1,0", {1, 0}}, Case{"1,1,0", "", {1, 0}},
        Case{"1,7,0", "", {1}}, Case{"-1", "", {}}, Case{"GPU-b1b1b1b1b1b1b1b1,0", "", {1, 0}}}) {
    alone(Kind::rocm, [&] {
      setenv("HIP_VISIBLE_DEVICES", given.hip, 1);
      setenv("CUDA_VISIBLE_DEVICES", given.cuda, 1);
      const int count = static_cast<int>(given.gpus.size());
      EXPECT_THROW(memory::DeviceMemory(Kind::rocm, count, 1), Error) << given.hip;
      for (int number = 0; number < count; ++number) {
        const memory::DeviceMemory memory(Kind::rocm, number, 1);
        EXPECT_EQ(memory.placement().device, number);
        EXPECT_EQ(memory::pci_address(memory.placement())->bus, 0x10 * (given.gpus[number] + 1)) << given.hip;
      }
    });
  }
}

}  // namespace
}  // namespace sennit::test::gpu
