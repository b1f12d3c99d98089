// Replaces the C++ parts of torch that would call the CUDA driver.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using namespace c10;

constexpr DeviceIndex device_count = 2;  // This must agree with patches.py.
thread_local DeviceIndex current = 0;

// All work is done by the time a call returns, so streams and events have nothing to do.
struct CurrentDeviceGuard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }

  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct ReadyHooks : at::CUDAHooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};

}  // namespace

// Python calls these through ctypes. The last registration wins, so `register_guard` is called after torch has loaded.
extern "C" void register_guard() { static impl::DeviceGuardImplRegistrar registrar(kCUDA, new CurrentDeviceGuard); }
extern "C" int current_index() { return current; }
extern "C" void set_current_index(int index) { current = static_cast<DeviceIndex>(index); }

// Autograd calls the two functions below. They replace torch's own only if this library is loaded first.
namespace at::accelerator {
std::optional<DeviceType> getAccelerator(bool) { return kCUDA; }
}  // namespace at::accelerator

namespace at::detail {
const CUDAHooksInterface& getCUDAHooks() {
  static auto* hooks = new ReadyHooks;
  return *hooks;
}
}  // namespace at::detail
