// The device and pinned allocators.
//
// Nothing is really recycled. Any new block counts as overlapping every block freed earlier into
// the same stream's pool, so findings do not depend on sizes.
#pragma once

#include <ATen/Context.h>

#include <cstring>

#include "state.h"

namespace simacc {

constexpr size_t kAlignment = 512;

inline void check_untracked_copies(const BlockPtr& block) {
  for (const PendingCopy& copy : state.pending_copies) {
    if (copy.host_block == block && !copy.tracked) {
      state.problems.push_back(
          "pinned-untracked: pinned block freed during a copy that the host allocator cannot "
          "attribute to it");
    }
  }
}

// Leaves the block's unfinished accesses for the pool's later blocks to inherit.
inline void return_to_pool(const Block& block) {
  // A recorded stream holds the block until its work so far is done.
  Clock safe = state.host_clock;
  for (StreamKey stream : block.recorded_streams) {
    if (stream != block.home_stream) {
      join(safe, state.stream_clocks[stream]);
    }
  }
  for (const Access& access : block.accesses) {
    if (covers(safe, access.stream, access.tick)) {
      continue;
    }
    Access& last = state.freed_by_pool[block.home_stream][access.stream];
    if (last.tick < access.tick) {
      last = access;
    }
  }
}

inline void free_block(void* context) {
  if (!context) {
    return;
  }
  std::lock_guard lock(state.mutex);
  BlockPtr block = state.blocks.at(static_cast<Block*>(context)->data);
  state.blocks.erase(block->data);
  state.usage(block->pinned).live -= block->size;
  if (block->pinned) {
    check_untracked_copies(block);
  } else {
    return_to_pool(*block);
  }
}

inline void check_memory_limit(int64_t size) {
  int64_t live = state.device_usage.live;
  bool fits = state.memory_limit == kNoLimit || size <= state.memory_limit - live;
  TORCH_CHECK_WITH(OutOfMemoryError, fits, "simacc: out of memory. Tried to allocate ", size,
                   " bytes with ", live, " of ", state.memory_limit, " in use");
}

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(bool pinned) : pinned_(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    auto device = pinned_ ? c10::Device(c10::kCPU) : c10::Device(device_type, current_device);
    if (size == 0) {
      return {nullptr, nullptr, &free_block, device};
    }
    at::globalContext().lazyInitDevice(device_type);
    std::lock_guard lock(state.mutex);
    touch_device(current_device);
    if (!pinned_) {
      check_memory_limit(size);
    }

    auto block = std::make_shared<Block>();
    size_t padded_size = (size + kAlignment - 1) / kAlignment * kAlignment;
    block->data = static_cast<char*>(std::aligned_alloc(kAlignment, padded_size));
    TORCH_CHECK(block->data, "simacc: out of memory");
    block->size = size;
    block->pinned = pinned_;
    block->home_stream = current_stream(current_device);
    // NaN as a float and -1 as an integer, so that an early read shows.
    std::memset(block->data, 0xFF, size);
    if (pinned_) {
      state.trace.push_back(c10::str("pin dev", current_device, " ", size));
    } else {
      block->inherited = state.freed_by_pool[block->home_stream];
    }
    state.blocks[block->data] = block;

    Usage& usage = state.usage(pinned_);
    usage.live += size;
    usage.peak = std::max(usage.peak, usage.live);
    return {block->data, block.get(), &free_block, device};
  }

  void copy_data(void* destination, const void* source, size_t size) const override {
    std::memcpy(destination, source, size);
  }

 private:
  bool pinned_;
};

inline Allocator* device_allocator = new Allocator(/*pinned=*/false);
inline Allocator* pinned_allocator = new Allocator(/*pinned=*/true);

inline void record_data_on_stream(const c10::DataPtr& data, const c10::Stream& stream) {
  std::lock_guard lock(state.mutex);
  // As in torch, storage slices and DLPack imports are skipped silently.
  if (data.get_deleter() != &free_block) {
    return;
  }
  if (BlockPtr block = find_block(data.get())) {
    block->recorded_streams.insert(stream_key(stream));
  }
}

}  // namespace simacc
