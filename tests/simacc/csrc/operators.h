// The few operators that a backend must bring, and a fallback to the CPU for all others.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include "accesses.h"
#include "allocators.h"
#include "copies.h"
#include "state.h"

namespace simacc {

// These touch no data, so the CPU kernel can run on the device tensor itself.
inline const std::set<std::string> kMetadataOps = {
    "aten::as_strided", "aten::view",         "aten::_reshape_alias",
    "aten::unfold",     "aten::set_",         "aten::is_set_to",
    "aten::resize_",    "aten::view_as_real", "aten::view_as_complex"};

// On hardware these block the host, which needs a value or an output size.
inline const std::set<std::string> kSynchronizingOps = {"aten::_local_scalar_dense",
                                                        "aten::nonzero",
                                                        "aten::masked_select",
                                                        "aten::equal",
                                                        "aten::_unique2",
                                                        "aten::unique_dim",
                                                        "aten::unique_consecutive",
                                                        "aten::bincount"};

// Sparse tensors can be built, moved and taken apart, but not computed with.
inline const std::set<std::string> kSparseOps = {"aten::_sparse_coo_tensor_with_dims",
                                                 "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                                 "aten::_indices",
                                                 "aten::_values",
                                                 "aten::indices",
                                                 "aten::values",
                                                 "aten::crow_indices",
                                                 "aten::col_indices",
                                                 "aten::ccol_indices",
                                                 "aten::row_indices",
                                                 "aten::_nnz",
                                                 "aten::sparse_dim",
                                                 "aten::dense_dim",
                                                 "aten::is_coalesced",
                                                 "aten::_coalesced_",
                                                 "aten::empty",
                                                 "aten::empty_like",
                                                 "aten::copy_",
                                                 "aten::copy_sparse_to_sparse_",
                                                 "aten::clone",
                                                 "aten::sparse_resize_",
                                                 "aten::sparse_resize_and_clear_",
                                                 "aten::resize_as_sparse_"};

inline Tensor empty_kernel(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                           std::optional<at::Layout>, std::optional<at::Device> device,
                           std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, device_allocator, c10::DispatchKeySet(dispatch_key),
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided_kernel(at::IntArrayRef size, at::IntArrayRef stride,
                                   std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                   std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, device_allocator,
                                           c10::DispatchKeySet(dispatch_key),
                                           c10::dtype_or_default(dtype));
}

inline void record_stream_kernel(Tensor& tensor, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == device_type,
              "simacc: record_stream needs a stream of the tensor's device type");
  record_data_on_stream(tensor.storage().data_ptr(), stream);
}

// One call of a device operator, computed by its CPU kernel on host aliases of the arguments.
class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {}

  void run(torch::jit::Stack* stack) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto& parameters = op_.schema().arguments();
    size_t first = stack->size() - parameters.size();
    for (size_t i = 0; i < parameters.size(); ++i) {
      argument_to_host((*stack)[first + i], parameters[i]);
    }
    if (device_ < 0) {
      device_ = current_device;
    }
    stream_ = current_stream(device_);
    queue_on_stream();
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    write_back_resized_outputs();
    for (size_t i = first; i < stack->size(); ++i) {
      result_to_device((*stack)[i]);
    }
  }

 private:
  struct Operand {
    Tensor device;
    Tensor host;
    bool is_write;
  };

  Tensor tensor_to_host(const Tensor& tensor, const c10::Argument& parameter) {
    if (!tensor.defined()) {
      return tensor;
    }
    // As on hardware, scalars and indices may stay on the host.
    bool allowed = on_device(tensor) ? device_ < 0 || device_ == tensor.get_device()
                                     : tensor.dim() == 0 || parameter.name() == "indices";
    TORCH_CHECK(allowed, "Expected all tensors to be on the same device, but ", name_,
                " got one on ", tensor.device());
    if (!on_device(tensor)) {
      return tensor;
    }
    device_ = tensor.get_device();
    bool is_write = parameter.alias_info() && parameter.alias_info()->isWrite();
    operands_.push_back({tensor, host_alias(tensor), is_write});
    return operands_.back().host;
  }

  void argument_to_host(c10::IValue& value, const c10::Argument& parameter) {
    if (value.isTensor()) {
      value = tensor_to_host(value.toTensor(), parameter);
    } else if (value.isDevice()) {
      device_ = resolve_index(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) {
        if (list.get(i).isTensor()) {
          list.set(i, tensor_to_host(list.get(i).toTensor(), parameter));
        }
      }
      value = list;
    }
  }

  void queue_on_stream() {
    std::lock_guard lock(state.mutex);
    advance(stream_);
    deliver_copies(state.stream_clocks[stream_]);
    for (const Operand& operand : operands_) {
      note_access(operand.device, stream_, operand.is_write, name_);
    }
    if (kSynchronizingOps.contains(name_)) {
      block_host(state.stream_clocks[stream_], name_);
    }
  }

  void write(const Tensor& device, const Tensor& host) {
    host_alias(device).copy_(host);
    std::lock_guard lock(state.mutex);
    note_access(device, stream_, /*is_write=*/true, name_);
  }

  // An `out=` alias that the kernel resized no longer matches the device tensor.
  void write_back_resized_outputs() {
    for (const Operand& operand : operands_) {
      if (operand.is_write && operand.device.sizes() != operand.host.sizes()) {
        operand.device.resize_(operand.host.sizes());
        write(operand.device, operand.host);
      }
    }
  }

  Tensor tensor_to_device(const Tensor& host) {
    if (!host.defined()) {
      return host;
    }
    for (const Operand& operand : operands_) {
      if (operand.host.is_same(host)) {
        return operand.device;
      }
    }
    auto options = host.options().device(device_type, device_);
    Tensor result = host.is_non_overlapping_and_dense()
                        ? at::empty_strided(host.sizes(), host.strides(), options)
                        : at::empty(host.sizes(), options);
    write(result, host);
    return result;
  }

  void result_to_device(c10::IValue& value) {
    if (value.isTensor()) {
      value = tensor_to_device(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> tensors = value.toTensorVector();
      for (Tensor& tensor : tensors) {
        tensor = tensor_to_device(tensor);
      }
      value = tensors;
    }
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  std::vector<Operand> operands_;
  int device_ = -1;  // Until an argument names one.
  StreamKey stream_ = 0;
};

inline void dense_fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!kMetadataOps.contains(op.schema().name())) {
    HostCall(op).run(stack);
    return;
  }
  size_t first = stack->size() - op.schema().arguments().size();
  c10::DeviceGuard guard((*stack)[first].toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

template <c10::DispatchKey CpuKey>
void sparse_fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(kSparseOps.contains(name), "simacc: could not run ", name,
                              " on a sparse tensor");
  op.redispatchBoxed(c10::DispatchKeySet(CpuKey), stack);
}

}  // namespace simacc
