// The kinds of limit that concern single ops.
#pragma once

#include <ATen/core/Tensor.h>

#include <limits>

#include "invented.h"
#include "state.h"

namespace sim {

namespace limits {
inline Limit copy_dimensions{"copy-dimensions"};
}

constexpr int64_t kLongestGraph = 200000;

inline void check_dtype(c10::ScalarType dtype) {
  if (c10::isComplexType(dtype)) enforce(limits::complex);
  if (c10::isFloat8Type(dtype)) enforce(limits::float8);
  if (dtype == c10::kHalf) enforce(limits::float16);
  if (dtype == c10::kDouble && limits::float64.answer == Limit::kRefused) enforce(limits::float64);
}

// A card with this limit stores and copies bfloat16, but no kernel takes it.
inline void check_kernel_dtype(c10::ScalarType dtype, const std::string& op) {
  if (dtype == c10::kBFloat16) enforce(limits::bfloat16, op);
}

inline bool is_narrowed(c10::ScalarType dtype) {
  return (limits::float64 && dtype == c10::kDouble) || (limits::int64 && dtype == c10::kLong);
}

inline bool exceeds_int32(const at::Tensor& host) {
  using Limits = std::numeric_limits<int32_t>;
  return host.numel() && (host.max().item<int64_t>() > Limits::max() || host.min().item<int64_t>() < Limits::min());
}

// Casting inf or NaN to an integer gives no meaningful value on any device, so it is no overflow.
inline bool only_infinities_overflow(const at::Tensor& source) {
  return source.is_floating_point() && !exceeds_int32(source.nan_to_num(0, 0, 0).to(c10::kLong));
}

// The tensor that a copy read, seen from the host.
struct Source {
  at::Tensor values;
  bool is_on_host = false;
};

// Leaves 32 bits of each value in a tensor that goes on reporting a 64-bit dtype.
inline void narrow(const at::Tensor& host, const std::string& op, const Source& source = {}) {
  const bool real = host.scalar_type() == c10::kDouble;
  if (!real && host.scalar_type() != c10::kLong) return;
  const Limit& integers = source.is_on_host && limits::int64_copy.answer == Limit::kSilent ? limits::int64_copy
                                                                                           : limits::int64;
  const Limit& limit = real ? limits::float64 : integers;
  if (!limit) return;
  if (invented::is(host.storage())) return real ? enforce(limit, op) : void();
  if (!real && !exceeds_int32(host)) return;
  at::Tensor distinct = host;
  for (int64_t dim = 0; dim < host.dim(); ++dim) {
    if (host.stride(dim) == 0 && host.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  distinct.copy_(distinct.to(real ? c10::kFloat : c10::kInt));
  if (!real && source.values.defined() && only_infinities_overflow(source.values)) return;
  enforce(limit, op);
}

inline void check_copy_to_card(const at::Tensor& source, c10::ScalarType dtype) {
  if (limits::int64_copy.answer != Limit::kRefused || !source.is_cpu() || invented::is(source.storage())) return;
  if (dtype == c10::kLong && source.scalar_type() == c10::kLong && exceeds_int32(source)) enforce(limits::int64_copy);
}

inline std::string two_devices(const std::string& op, c10::Device first, c10::Device second) {
  return c10::str(op, " found at least two devices, ", first, " and ", second);
}

inline void check_host_argument(const at::Tensor& host, bool written, c10::Device device, const std::string& op) {
  if (!limits::host_operand || (host.dim() == 0 && !written)) return;
  if (limits::host_operand.answer == Limit::kRefused) {
    return enforce(limits::host_operand, two_devices(op, device, host.device()));
  }
  // A silent copy to the card cannot serve as an output.
  TORCH_CHECK(!written, "Expected all tensors to be on one device, but ", two_devices(op, device, host.device()),
              ". Move the tensor with .to(device).");
  enforce(limits::host_operand, op);
}

inline bool is_one_of(const std::string& name, std::initializer_list<const char*> names) {
  return std::any_of(names.begin(), names.end(), [&](const char* other) { return name == other; });
}

// Seen only for a source that is not contiguous.
inline void check_copy_from_card(const at::Tensor& source) {
  if (source.dim() > 8 && !source.is_contiguous()) enforce(limits::copy_dimensions, std::to_string(source.dim()));
}

inline void count_op(const std::string& op) {
  if (limits::unmarked_step && ++queued_ops == kLongestGraph) enforce(limits::unmarked_step, op);
}

}  // namespace sim
