// The few ops that cannot simply run on the host.
#pragma once

#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/to_native.h>
#include <c10/core/DeviceGuard.h>

#include "fallback.h"

namespace sim {

template <class Make>
at::Tensor make_empty(std::optional<c10::ScalarType> asked, std::optional<c10::Device> device, Make make) {
  const c10::ScalarType dtype = c10::dtype_or_default(asked);
  c10::DeviceGuard guard(resolve(device ? device->index() : -1));
  check_dtype(dtype);
  at::Tensor made = make(c10::DispatchKeySet(kKey), dtype);
  // Leftover bits in a part that nobody has written would look like an overflow.
  if (is_narrowed(dtype) && made.storage().nbytes() && !(invented::rehearsing && invented::drop_values(made.storage()))) {
    std::memset(made.data_ptr(), 0, made.storage().nbytes());
  }
  return made;
}

inline at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device> device, std::optional<bool> pinned,
                        std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return make_empty(dtype, device, [&](auto keys, auto type) {
    return at::detail::empty_generic(size, allocator(), keys, type, format);
  });
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  return make_empty(dtype, device, [&](auto keys, auto type) {
    return at::detail::empty_strided_generic(size, stride, allocator(), keys, type);
  });
}

inline at::Tensor& set_empty(at::Tensor& self) { return self.set_(self.new_empty({0})); }

// The CPU's kernel has no generator argument, and would draw from the host's.
inline std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - p : 1;
  at::Tensor mask = at::empty_like(input, input.options().dtype(c10::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

// Without this, Module.to(device) makes new parameters and so unties tied weights.
inline bool can_shallow_copy(const at::Tensor& self, const at::Tensor& from) {
  auto dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || on_card(tensor)) && tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return self.key_set() == from.key_set() || (dense(self) && dense(from));
}

inline at::Tensor checked_to_dtype(const at::Tensor& self, c10::ScalarType dtype, bool non_blocking, bool copy,
                                   std::optional<c10::MemoryFormat> format) {
  if (dtype == c10::kDouble && self.scalar_type() != dtype) {
    enforce(limits::float64_cast);
    dtype = c10::kFloat;
  }
  return at::native::to(self, dtype, non_blocking, copy, format);
}

inline void check_format(std::optional<c10::MemoryFormat> format) {
  if (format == c10::MemoryFormat::ChannelsLast || format == c10::MemoryFormat::ChannelsLast3d) {
    enforce(limits::channels_last);
  }
}

inline at::Tensor checked_contiguous(const at::Tensor& self, c10::MemoryFormat format) {
  if (self.is_contiguous(format)) return self;
  check_format(format);
  return self.clone(format);
}

inline at::Tensor checked_to_copy(const at::Tensor& self, std::optional<c10::ScalarType> dtype,
                                  std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                                  std::optional<bool> pinned, bool non_blocking,
                                  std::optional<c10::MemoryFormat> format) {
  check_format(format);
  return at::native::_to_copy(self, dtype, layout, device, pinned, non_blocking, format);
}

inline at::Tensor host_view(const at::Tensor& tensor) {
  resolve(tensor.device().index());
  check_not_freed(tensor);
  return shaped_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
}

}  // namespace sim
