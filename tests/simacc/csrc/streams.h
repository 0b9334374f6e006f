// Devices, streams and events, behind the interfaces through which torch reaches a backend.
#pragma once

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>

#include "allocators.h"
#include "copies.h"
#include "state.h"

namespace simacc {

struct Event {
  Clock clock;
  int polls = 0;
};

// Says "not yet" a set number of times, then lets the work finish.
inline bool poll(const Clock& clock, int& polls) {
  if (!host_has_seen(clock) && polls < state.polls_until_done) {
    ++polls;
    return false;
  }
  finish_work(clock);
  polls = 0;
  return true;
}

inline c10::Stream make_stream(int device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(device_type, device), id);
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return device_type;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return kDeviceCount;
  }

  c10::Device getDevice() const override {
    return c10::Device(device_type, current_device);
  }

  void setDevice(c10::Device device) const override {
    current_device = resolve_index(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    int index = resolve_index(device);
    return make_stream(index, current_stream_ids[index]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(resolve_index(device), 0);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    int index = resolve_index(device);
    std::lock_guard lock(state.mutex);
    touch_device(index);
    int slot = state.streams_created[index]++ % kStreamPoolSize;
    return make_stream(index, 1 + slot);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return previous;
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "simacc: event device ",
                static_cast<int>(device), " does not match the recording stream's device");
    std::lock_guard lock(state.mutex);
    if (!*handle) {
      *handle = new Event;
    }
    advance(stream_key(stream));
    *static_cast<Event*>(*handle) = Event{state.stream_clocks[stream_key(stream)]};
  }

  // The handle is null until the event is recorded, and waiting for it then does nothing.
  void block(void* handle, const c10::Stream& stream) const override {
    std::lock_guard lock(state.mutex);
    if (handle) {
      join(state.stream_clocks[stream_key(stream)], static_cast<Event*>(handle)->clock);
    }
  }

  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(handle);
  }

  double elapsedTime(void*, void*, c10::DeviceIndex) const override {
    return 0;
  }

  bool queryEvent(void* handle) const override {
    std::lock_guard lock(state.mutex);
    auto* event = static_cast<Event*>(handle);
    return !event || poll(event->clock, event->polls);
  }

  bool queryStream(const c10::Stream& stream) const override {
    std::lock_guard lock(state.mutex);
    StreamKey key = stream_key(stream);
    return poll(state.stream_clocks[key], state.stream_polls[key]);
  }

  void synchronizeEvent(void* handle) const override {
    std::lock_guard lock(state.mutex);
    if (handle) {
      block_host(static_cast<Event*>(handle)->clock, "event");
    }
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    std::lock_guard lock(state.mutex);
    block_host(state.stream_clocks[stream_key(stream)], "stream");
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    std::lock_guard lock(state.mutex);
    int index = device < 0 ? current_device : device;
    Clock queued;
    for (const auto& [stream, clock] : state.stream_clocks) {
      if (device_of(stream) == index) {
        join(queued, clock);
      }
    }
    block_host(queued, "device");
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_data_on_stream(data, stream);
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  std::string showConfig() const override {
    return "  - simacc\n";
  }

  c10::DeviceIndex deviceCount() const override {
    return kDeviceCount;
  }

  c10::DeviceIndex getCurrentDevice() const override {
    return current_device;
  }

  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return (state.touched_devices >> device) & 1;
  }

  bool isPinnedPtr(const void* pointer) const override {
    std::lock_guard lock(state.mutex);
    BlockPtr block = find_block(pointer);
    return block && block->pinned;
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator;
  }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override {
    return true;
  }
};

struct XpuHooks : Hooks<at::XPUHooksInterface> {
  bool hasXPU() const override {
    return true;
  }
};

}  // namespace simacc
