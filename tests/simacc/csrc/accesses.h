// Checks each use of device memory against the earlier uses that may still be running.
#pragma once

#include "state.h"

namespace simacc {

inline void check_recycled_memory(Block& block, const Access& access, const Clock& now) {
  for (const auto& [stream, earlier] : block.inherited) {
    if (!covers(now, earlier.stream, earlier.tick)) {
      state.problems.push_back(
          c10::str("reuse-after-free: ", access.op, " on ", stream_name(access.stream),
                   " uses memory from the pool of ", stream_name(block.home_stream), " that ",
                   earlier.op, " on ", stream_name(earlier.stream),
                   " may still be using (missing record_stream or wait)"));
    }
  }
  block.inherited.clear();
}

inline void check_races(const Block& block, const Access& access, const Clock& now) {
  for (const Access& earlier : block.accesses) {
    bool ordered = covers(now, earlier.stream, earlier.tick);
    bool overlaps = earlier.begin < access.end && access.begin < earlier.end;
    if (!ordered && overlaps && (access.is_write || earlier.is_write)) {
      state.problems.push_back(c10::str("race: ", access.op, access.is_write ? " writes" : " reads",
                                        " on ", stream_name(access.stream), " unordered with ",
                                        earlier.op, earlier.is_write ? " writing" : " reading",
                                        " on ", stream_name(earlier.stream), " (missing wait)"));
    }
  }
}

// Drops the accesses that can reveal no further race, so that the log stays short.
inline void log_access(Block& block, const Access& access) {
  std::erase_if(block.accesses, [&](const Access& earlier) {
    bool contained = access.begin <= earlier.begin && earlier.end <= access.end;
    bool superseded =
        earlier.stream == access.stream && contained && (access.is_write || !earlier.is_write);
    return superseded || covers(state.host_clock, earlier.stream, earlier.tick);
  });
  block.accesses.push_back(access);
}

// Notes that the operation last queued on `stream` uses the memory of `tensor`.
inline void note_access(const Tensor& tensor, StreamKey stream, bool is_write,
                        const std::string& op) {
  if (tensor.numel() == 0) {
    return;
  }
  BlockPtr block = find_block(tensor.const_data_ptr());
  if (!block) {
    return;
  }
  size_t span = 1;
  for (int dim = 0; dim < tensor.dim(); ++dim) {
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  size_t begin = static_cast<const char*>(tensor.const_data_ptr()) - block->data;
  size_t end = begin + span * tensor.element_size();
  Clock& now = state.stream_clocks[stream];
  Access access{begin, end, stream, now[stream], is_write, op};
  check_recycled_memory(*block, access, now);
  check_races(*block, access, now);
  log_access(*block, access);
}

}  // namespace simacc
