// The chosen OpenCL device, by the rules of target/opencl.py. Private: include <mlc_paged.h>.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "error.h"

namespace mlc_paged::detail::opencl {

constexpr char kLoader[] = "libOpenCL.so.1";
constexpr char kNoDevice[] =
    "this machine has no OpenCL device (a GPU needs its maker's OpenCL driver, and the loader "
    "libOpenCL.so.1)";

struct Device {
  void* handle;
  std::string name;  // with its platform's
  bool is_gpu, shares_host_memory;
  uint64_t memory_bytes, local_bytes, max_threads;
};

inline bool is_arch(const std::string& arch) {
  return arch.rfind("gfx", 0) == 0 || arch == "nvidia" || arch == "intel" || arch == "generic";
}

// Gives OpenCL's status, or -1 with no loader. Each argument must have the width of its parameter.
template <typename... Args>
int call(const char* name, Args... args) {
  static void* const loader = dlopen(kLoader, RTLD_NOW);
  void* function = loader ? dlsym(loader, name) : nullptr;
  return function ? reinterpret_cast<int (*)(Args...)>(function)(args...) : -1;
}

template <typename... Args>
std::vector<void*> handles(const char* name, Args... args) {
  uint32_t count = 0;
  if (call(name, args..., 0, nullptr, &count) || !count) return {};
  std::vector<void*> found(count);
  if (call(name, args..., count, found.data(), nullptr)) return {};
  return found;
}

inline Device describe(void* platform, void* device) {
  constexpr uint32_t kPlatformName = 0x0902, kType = 0x1000, kMaxThreads = 0x1004, kMemory = 0x101F,
                     kLocalMemory = 0x1023, kName = 0x102B, kUnifiedMemory = 0x1035, kGpu = 4;
  const auto text = [](const char* function, void* handle, uint32_t name) {
    char value[1024] = {};
    call(function, handle, name, sizeof value - 1, value, nullptr);
    return std::string(value);
  };
  const auto number = [&](uint32_t name) {
    uint64_t value = 0;
    call("clGetDeviceInfo", device, name, sizeof value, &value, nullptr);
    return value;
  };
  const bool is_gpu = number(kType) & kGpu;
  return {device,
          text("clGetDeviceInfo", device, kName) + " (" +
              text("clGetPlatformInfo", platform, kPlatformName) + ")",
          is_gpu,
          !is_gpu || number(kUnifiedMemory),
          number(kMemory),
          number(kLocalMemory),
          number(kMaxThreads)};
}

inline std::optional<Device> choose_device() {
  constexpr uint64_t kAllDevices = 0xFFFFFFFF;
  std::vector<Device> devices;
  for (void* platform : handles("clGetPlatformIDs")) {
    for (void* device : handles("clGetDeviceIDs", platform, kAllDevices)) {
      devices.push_back(describe(platform, device));
    }
  }
  if (devices.empty()) return std::nullopt;
  std::stable_sort(devices.begin(), devices.end(), [](const Device& a, const Device& b) {
    return std::pair(!a.is_gpu, a.shares_host_memory) < std::pair(!b.is_gpu, b.shares_host_memory);
  });
  const char* variable = std::getenv("MLC_PAGED_OPENCL_DEVICE");
  const std::string choice = variable ? variable : "";
  const bool is_number = !choice.empty() && choice.size() <= 2 &&
                         choice.find_first_not_of("0123456789") == std::string::npos;
  std::string listed;
  for (size_t i = 0; i < devices.size(); ++i) {
    const std::string& name = devices[i].name;
    if (is_number ? std::stoul(choice) == i : strcasestr(name.c_str(), choice.c_str()) != nullptr) {
      return devices[i];
    }
    listed += (i ? ", " : "") + std::to_string(i) + ": " + name;
  }
  fail("MLC_PAGED_OPENCL_DEVICE=", choice, " is none of this machine's, which are ", listed, ".");
}

inline const std::optional<Device>& device() {
  static const std::optional<Device> chosen = choose_device();
  return chosen;
}

constexpr uint64_t kMinThreads = 256;  // in a work-group

// A device with smaller work-groups does not count, since no library would run on it.
inline bool is_present() { return device() && device()->max_threads >= kMinThreads; }

inline std::string mismatch(uint64_t local_bytes) {
  if (!device()) return kNoDevice;
  const Device& own = *device();
  if (own.max_threads < kMinThreads) {
    return "it needs work-groups of 256, and " + own.name + " has " +
           std::to_string(own.max_threads);
  }
  if (local_bytes <= own.local_bytes) return "";
  return "it needs " + std::to_string((local_bytes + 1023) / 1024) + " KiB of local memory, and " +
         own.name + " has " + std::to_string(own.local_bytes / 1024);
}

}  // namespace mlc_paged::detail::opencl
