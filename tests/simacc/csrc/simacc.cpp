// The entry points that Python calls. This is the only translation unit, because parsing torch's
// headers takes most of the build time.
#include <pthread.h>
#include <torch/library.h>

#include <utility>

#include "allocators.h"
#include "copies.h"
#include "operators.h"
#include "state.h"
#include "streams.h"

namespace simacc {

// torch has cached a stateless stub by now, so its vtable is swapped in place.
template <class Replacement, class Interface>
void replace_hooks(const Interface& stub) {
  static_assert(sizeof(Replacement) == sizeof(Interface));
  new (const_cast<Interface*>(&stub)) Replacement;
}

// Never destroyed, since that would undo its registrations.
torch::Library& new_library(const char* name, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

template <c10::KernelFunction::BoxedKernelFunction* Kernel>
void register_fallback(c10::DispatchKey key) {
  new_library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<Kernel>());
}

template <c10::DispatchKey CpuKey>
void register_sparse(c10::DispatchKey key) {
  register_fallback<&sparse_fallback<CpuKey>>(key);
  // These have default kernels that raise, and a default outranks a fallback.
  torch::Library& aten = new_library("aten", key);
  for (const char* name : {"indices", "values", "crow_indices", "col_indices", "ccol_indices",
                           "row_indices", "is_coalesced"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&sparse_fallback<CpuKey>>());
  }
}

void register_operators(bool xpu) {
  using Key = c10::DispatchKey;
  torch::Library& aten = new_library("aten", dispatch_key);
  aten.impl("empty.memory_format", &empty_kernel);
  aten.impl("empty_strided", &empty_strided_kernel);
  aten.impl("copy_", &copy_kernel);
  aten.impl("record_stream", &record_stream_kernel);
  register_fallback<&dense_fallback>(dispatch_key);
  register_sparse<Key::SparseCPU>(xpu ? Key::SparseXPU : Key::SparseCUDA);
  register_sparse<Key::SparseCsrCPU>(xpu ? Key::SparseCsrXPU : Key::SparseCsrCUDA);
}

// Holding the mutex across a fork gives the child a consistent state.
void before_fork() {
  state.mutex.lock();
}

void after_fork_in_parent() {
  state.mutex.unlock();
}

void after_fork_in_child() {
  // The child's thread has a new id and so cannot unlock the old mutex.
  new (&state.mutex) std::recursive_mutex;
  state.in_bad_fork = state.touched_devices != 0;
}

// The result is valid until this thread's next call.
const char* take_lines(std::vector<std::string>& lines) {
  static thread_local std::string text;
  std::lock_guard lock(state.mutex);
  text.clear();
  for (const std::string& line : lines) {
    text += line + "\n";
  }
  lines.clear();
  return text.c_str();
}

extern "C" {

void sim_install(bool xpu) {
  device_type = xpu ? c10::kXPU : c10::kCUDA;
  dispatch_key = xpu ? c10::DispatchKey::XPU : c10::DispatchKey::CUDA;
  if (xpu) {
    replace_hooks<XpuHooks>(at::detail::getXPUHooks());
  } else {
    replace_hooks<CudaHooks>(at::detail::getCUDAHooks());
  }
  c10::impl::DeviceGuardImplRegistrar(device_type, new GuardImpl);
  c10::SetAllocator(device_type, device_allocator);
  register_operators(xpu);
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void sim_finish_all_work() {
  std::lock_guard lock(state.mutex);
  Clock queued;
  for (const auto& [stream, clock] : state.stream_clocks) {
    join(queued, clock);
  }
  finish_work(queued);
}

void sim_begin_watch(int polls) {
  std::lock_guard lock(state.mutex);
  sim_finish_all_work();
  state.problems.clear();
  state.trace.clear();
  state.touched_devices = 0;
  std::fill_n(state.streams_created, kDeviceCount, 0);
  state.polls_until_done = polls;
  state.device_usage.peak = state.device_usage.live;
  state.pinned_usage.peak = state.pinned_usage.live;
}

const char* sim_take_problems() {
  return take_lines(state.problems);
}

const char* sim_take_trace() {
  return take_lines(state.trace);
}

int sim_current_device() {
  return current_device;
}

void sim_touch_device(int device) {
  std::lock_guard lock(state.mutex);
  state.touched_devices |= 1 << device;
}

bool sim_device_was_touched(int device) {
  std::lock_guard lock(state.mutex);
  return (state.touched_devices >> device) & 1;
}

bool sim_in_bad_fork() {
  return state.in_bad_fork;
}

int64_t sim_live_bytes(bool pinned) {
  std::lock_guard lock(state.mutex);
  return state.usage(pinned).live;
}

int64_t sim_peak_bytes(bool pinned) {
  std::lock_guard lock(state.mutex);
  return state.usage(pinned).peak;
}

int64_t sim_exchange_memory_limit(int64_t limit) {
  std::lock_guard lock(state.mutex);
  return std::exchange(state.memory_limit, limit);
}

}  // extern "C"

}  // namespace simacc
