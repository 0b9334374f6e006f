// The simulator's state, and the vector clocks that order work across streams and the host.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace simacc {

using at::Tensor;

constexpr int kDeviceCount = 2;
constexpr int kStreamPoolSize = 32;
constexpr int64_t kNoLimit = -1;

// Identifies a stream across devices.
using StreamKey = int;

// For each stream, the last of its ticks that is known to have finished.
using Clock = std::map<StreamKey, uint64_t>;

// One operation's use of the bytes [begin, end) of a block.
struct Access {
  size_t begin;
  size_t end;
  StreamKey stream;
  uint64_t tick;
  bool is_write;
  std::string op;
};

using LastAccesses = std::map<StreamKey, Access>;

// One allocation, on a device or pinned. Both kinds live in host memory.
struct Block {
  char* data;
  size_t size;
  bool pinned;
  StreamKey home_stream;  // Current at allocation. Its pool gets the block back.
  std::set<StreamKey> recorded_streams;
  std::vector<Access> accesses;
  LastAccesses inherited;  // Last uses of the memory that this block may recycle.

  ~Block() {
    std::free(data);
  }
};

using BlockPtr = std::shared_ptr<Block>;

// A non-blocking copy whose end the host has not seen yet.
struct PendingCopy {
  StreamKey stream;
  uint64_t tick;
  BlockPtr host_block;
  BlockPtr device_block;  // Held so that a late copy never writes to freed memory.
  char* host_data;
  char* device_data;
  std::string snapshot;  // The source at the time the copy was queued.
  bool to_device;
  bool tracked;  // Whether torch's host allocator could attribute the copy to its block.
  bool delivered = false;
  bool reported = false;
};

struct Usage {
  int64_t live = 0;
  int64_t peak = 0;
};

struct State {
  std::recursive_mutex mutex;

  Clock host_clock;
  std::map<StreamKey, Clock> stream_clocks;
  std::map<StreamKey, int> stream_polls;
  int streams_created[kDeviceCount] = {};
  int polls_until_done = 2;

  std::map<char*, BlockPtr> blocks;
  std::map<StreamKey, LastAccesses> freed_by_pool;
  std::list<PendingCopy> pending_copies;
  Usage device_usage;
  Usage pinned_usage;
  int64_t memory_limit = kNoLimit;

  std::vector<std::string> problems;
  std::vector<std::string> trace;
  int touched_devices = 0;  // One bit for each device.
  bool in_bad_fork = false;

  Usage& usage(bool pinned) {
    return pinned ? pinned_usage : device_usage;
  }
};

// Never destroyed: tensors can outlive static destructors.
inline State& state = *new State;

inline c10::DeviceType device_type;
inline c10::DispatchKey dispatch_key;
inline thread_local int current_device = 0;
inline thread_local int current_stream_ids[kDeviceCount] = {};

inline StreamKey stream_key(int device, int id) {
  return id * kDeviceCount + device;
}

inline StreamKey stream_key(const c10::Stream& stream) {
  return stream_key(stream.device_index(), stream.id());
}

inline StreamKey current_stream(int device) {
  return stream_key(device, current_stream_ids[device]);
}

inline int device_of(StreamKey stream) {
  return stream % kDeviceCount;
}

inline std::string stream_name(StreamKey stream) {
  return c10::str("dev", device_of(stream), "/s", stream / kDeviceCount);
}

inline int resolve_index(c10::Device device) {
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < kDeviceCount, "simacc: invalid device ordinal ", index);
  return index;
}

// Marks the point where a real runtime would open a context on the device.
inline void touch_device(int device) {
  TORCH_CHECK(!state.in_bad_fork, "simacc: Cannot re-initialize the device in forked subprocess");
  state.touched_devices |= 1 << device;
}

inline BlockPtr find_block(const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto after = state.blocks.upper_bound(address);
  if (after == state.blocks.begin()) {
    return nullptr;
  }
  const BlockPtr& block = std::prev(after)->second;
  return address < block->data + block->size ? block : nullptr;
}

// Orders everything that `other` has seen before whatever `clock` does next.
inline void join(Clock& clock, const Clock& other) {
  for (const auto& [stream, tick] : other) {
    clock[stream] = std::max(clock[stream], tick);
  }
}

inline bool covers(const Clock& clock, StreamKey stream, uint64_t tick) {
  auto entry = clock.find(stream);
  return entry != clock.end() && entry->second >= tick;
}

inline bool host_has_seen(const Clock& clock) {
  for (const auto& [stream, tick] : clock) {
    if (!covers(state.host_clock, stream, tick)) {
      return false;
    }
  }
  return true;
}

// Queues one operation, which starts after everything that the host has waited for.
inline void advance(StreamKey stream) {
  touch_device(device_of(stream));
  Clock& clock = state.stream_clocks[stream];
  join(clock, state.host_clock);
  ++clock[stream];
}

}  // namespace simacc
