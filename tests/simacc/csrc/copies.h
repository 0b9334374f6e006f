// Copies to, from and between devices, and the host waits that complete the deferred ones.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

#include "accesses.h"
#include "state.h"

namespace simacc {

inline bool on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == device_type;
}

// A CPU tensor over the same memory, for CPU kernels to work on.
inline Tensor host_alias(const Tensor& tensor) {
  auto options = at::TensorOptions().dtype(tensor.dtype());
  if (tensor.numel() == 0) {
    return at::empty(tensor.sizes(), options);
  }
  void* data = const_cast<void*>(tensor.const_data_ptr());
  return at::from_blob(data, tensor.sizes(), tensor.strides(), options);
}

inline void check_source_unchanged(PendingCopy& copy) {
  if (!copy.to_device || copy.reported) {
    return;
  }
  if (std::memcmp(copy.host_data, copy.snapshot.data(), copy.snapshot.size()) != 0) {
    copy.reported = true;
    state.problems.push_back(c10::str("pinned-overwrite: source of a ", copy.snapshot.size(),
                                      "-byte copy on ", stream_name(copy.stream),
                                      " changed before the host knew the copy had ended"));
  }
}

// Bytes reach the device as late as `clock` allows, so a fault corrupts data as well.
inline void deliver_copies(const Clock& clock) {
  for (PendingCopy& copy : state.pending_copies) {
    if (copy.to_device && !copy.delivered && covers(clock, copy.stream, copy.tick)) {
      check_source_unchanged(copy);
      std::memcpy(copy.device_data, copy.host_data, copy.snapshot.size());
      copy.delivered = true;
    }
  }
}

// Lets the host see the end of everything that `clock` covers, without a line in the trace.
inline void finish_work(const Clock& clock) {
  join(state.host_clock, clock);
  deliver_copies(state.host_clock);
  state.pending_copies.remove_if([](PendingCopy& copy) {
    if (!covers(state.host_clock, copy.stream, copy.tick)) {
      return false;
    }
    if (copy.to_device) {
      check_source_unchanged(copy);
    } else {
      std::memcpy(copy.host_data, copy.snapshot.data(), copy.snapshot.size());
    }
    return true;
  });
}

inline void block_host(const Clock& clock, const std::string& reason) {
  finish_work(clock);
  state.trace.push_back("sync " + reason);
}

inline void copy_on_device(const Tensor& destination, const Tensor& source) {
  {
    std::lock_guard lock(state.mutex);
    StreamKey stream = current_stream(source.get_device());
    Clock& source_clock = state.stream_clocks[stream];
    Clock& destination_clock = state.stream_clocks[current_stream(destination.get_device())];
    // Across devices, torch makes the two current streams wait for each other.
    join(source_clock, destination_clock);
    advance(stream);
    deliver_copies(source_clock);
    note_access(source, stream, /*is_write=*/false, "d2d copy");
    note_access(destination, stream, /*is_write=*/true, "d2d copy");
    join(destination_clock, source_clock);
  }
  host_alias(destination).copy_(host_alias(source));
}

inline bool is_plain_memcpy(const Tensor& destination, const Tensor& source) {
  if (destination.dtype() != source.dtype() || destination.sizes() != source.sizes()) {
    return false;
  }
  if (destination.is_contiguous() && source.is_contiguous()) {
    return true;
  }
  return destination.strides() == source.strides() && destination.is_non_overlapping_and_dense();
}

// A temporary on the host is pageable, so the side that converts decides whether a copy overlaps.
inline void copy_through_temporaries(Tensor& destination, const Tensor& source, bool non_blocking) {
  bool convert_first =
      on_device(destination) ? (device_type == c10::kXPU || !non_blocking) : non_blocking;
  Tensor converted = convert_first ? source.to(destination.scalar_type()) : source;
  Tensor dense = converted.expand_as(destination).contiguous();
  if (destination.is_contiguous() && destination.dtype() == dense.dtype()) {
    destination.copy_(dense, non_blocking);
    return;
  }
  Tensor landing = at::empty(destination.sizes(), destination.options().dtype(dense.dtype()));
  landing.copy_(dense, non_blocking);
  destination.copy_(landing, non_blocking);
}

inline void transfer(const Tensor& device, const Tensor& host, bool to_device, bool non_blocking) {
  char* device_data = static_cast<char*>(const_cast<void*>(device.const_data_ptr()));
  char* host_data = static_cast<char*>(const_cast<void*>(host.const_data_ptr()));
  char* source_data = to_device ? host_data : device_data;
  size_t size = device.nbytes();

  std::lock_guard lock(state.mutex);
  StreamKey stream = current_stream(device.get_device());
  Clock& clock = state.stream_clocks[stream];
  BlockPtr host_block = find_block(host_data);
  bool deferred = non_blocking && host_block;
  std::string direction = to_device ? "h2d" : "d2h";
  const char* mode = deferred ? "async" : non_blocking ? "pageable" : "blocking";
  advance(stream);
  note_access(device, stream, /*is_write=*/to_device, direction + " copy");
  state.trace.push_back(c10::str(direction, " ", stream_name(stream), " ", size, " ", mode));
  if (!deferred || !to_device) {
    deliver_copies(clock);
  }

  if (!deferred) {
    if (!non_blocking || !to_device) {
      block_host(clock, "copy");
    }
    std::memcpy(to_device ? device_data : host_data, source_data, size);
    return;
  }
  for (PendingCopy& earlier : state.pending_copies) {
    if (earlier.host_block == host_block) {
      check_source_unchanged(earlier);
    }
  }
  // torch finds a pinned block by the storage's context or by the block's first byte.
  bool owns_block = host.storage().data_ptr().get_context() == host_block.get();
  state.pending_copies.push_back({
      .stream = stream,
      .tick = clock[stream],
      .host_block = host_block,
      .device_block = find_block(device_data),
      .host_data = host_data,
      .device_data = device_data,
      .snapshot = std::string(source_data, size),
      .to_device = to_device,
      .tracked = owns_block || host_data == host_block->data,
  });
}

inline Tensor& copy_kernel(Tensor& destination, const Tensor& source, bool non_blocking) {
  if (destination.numel() == 0) {
    return destination;
  }
  if (on_device(destination) && on_device(source)) {
    copy_on_device(destination, source);
  } else if (!is_plain_memcpy(destination, source)) {
    copy_through_temporaries(destination, source, non_blocking);
  } else if (on_device(destination)) {
    transfer(destination, source, /*to_device=*/true, non_blocking);
  } else {
    transfer(source, destination, /*to_device=*/false, non_blocking);
  }
  return destination;
}

}  // namespace simacc
