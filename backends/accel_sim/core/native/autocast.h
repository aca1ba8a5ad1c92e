// Autocast by policies, which autocast.py assigns to ops.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "fallback.h"

// ATen/autocast_mode.h would triple the time to compile.
namespace at::autocast {
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(c10::DeviceType device_type);
}  // namespace at::autocast

namespace sim {

enum Policy { kLower, kLowerFirst, kFloat32, kWidest, kRefused };

inline bool holds_float32(const c10::IValue& value) {
  if (value.isTensor()) return on_card(value.toTensor()) && value.toTensor().scalar_type() == c10::kFloat;
  return value.isTensorList() && std::any_of(value.toListRef().begin(), value.toListRef().end(), holds_float32);
}

// Whether the tensor has values of its own, unlike one that is being traced or transformed.
inline bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  const c10::DispatchKeySet wrappers{Key::Python, Key::Functionalize, Key::FuncTorchBatched, Key::FuncTorchGradWrapper};
  return tensor.has_storage() && !tensor.key_set().has_any(wrappers) && !tensor._is_zerotensor();
}

// Runs an op whose floating-point inputs are all float32 a second time, unlowered. narrowing.h compares the results.
inline void check_accuracy(const c10::OperatorHandle& op, torch::jit::Stack arguments, const at::Tensor& result) {
  if (c10::impl::TorchDispatchModeTLS::stack_len() || !on_card(result) || !is_plain(result)) return;
  if (rehearsal::is_invented(result)) return;
  if (!result.is_floating_point()) return;  // It may be float32: softmax(x, dtype=float32) has x lowered all the same.
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  c10::SmallVector<at::Tensor, 4> inputs;
  for (c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !on_card(argument.toTensor())) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (!is_plain(tensor) || (tensor.is_floating_point() && tensor.scalar_type() != c10::kFloat)) return;
    if (tensor.is_floating_point()) inputs.push_back(on_host(tensor));
    // Batch norm must not update its running statistics twice.
    argument = tensor.dim() == 1 ? on_host(tensor).clone() : on_host(tensor);
  }
  if (inputs.empty()) return;
  op.callBoxed(&arguments);
  narrowing::judge(op.schema().name(), inputs, arguments.back().toTensor(), on_host(result), result);
}

template <Policy policy, bool checked = false>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (policy == kRefused) notify("autocast-bce", op.schema().name());
  c10::impl::ExcludeDispatchKeyGuard off(kAutocastKey);
  const auto first = stack->end() - op.schema().arguments().size();
  const auto last = policy == kLowerFirst ? first + 1 : stack->end();
  const bool wide = policy == kFloat32 || (policy == kWidest && std::any_of(first, last, holds_float32));
  const c10::ScalarType dtype = wide ? c10::kFloat : at::autocast::get_autocast_dtype(kType);
  torch::jit::Stack given;
  if (checked) given.assign(first, stack->end());
  for (auto value = first; value != last; ++value) {
    if (value->isTensor()) {
      *value = at::autocast::cached_cast(dtype, value->toTensor(), kType);
    } else if (value->isTensorList()) {
      c10::List<at::Tensor> cast;
      for (const at::Tensor& item : value->toTensorVector()) cast.push_back(at::autocast::cached_cast(dtype, item, kType));
      *value = cast;
    }
  }
  op.callBoxed(stack);
  if (checked) check_accuracy(op, std::move(given), stack->back().toTensor());
}

inline torch::CppFunction autocast_kernel(int64_t policy, bool checked) {
  if (checked && policy == kLower) return torch::CppFunction::makeFromBoxedFunction<&autocast<kLower, true>>();
  if (checked && policy == kLowerFirst) return torch::CppFunction::makeFromBoxedFunction<&autocast<kLowerFirst, true>>();
  switch (policy) {
    case kLower: return torch::CppFunction::makeFromBoxedFunction<&autocast<kLower>>();
    case kLowerFirst: return torch::CppFunction::makeFromBoxedFunction<&autocast<kLowerFirst>>();
    case kFloat32: return torch::CppFunction::makeFromBoxedFunction<&autocast<kFloat32>>();
    case kWidest: return torch::CppFunction::makeFromBoxedFunction<&autocast<kWidest>>();
    default: return torch::CppFunction::makeFromBoxedFunction<&autocast<kRefused>>();
  }
}

inline void set_autocast_policy(std::string op, int64_t policy, bool checked) {
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", kAutocastKey, __FILE__, __LINE__);
  aten->impl(op.c_str(), autocast_kernel(policy, checked));
}

}  // namespace sim

TORCH_LIBRARY_FRAGMENT(accel_sim, ops) { ops.def("set_autocast_policy", sim::set_autocast_policy); }
