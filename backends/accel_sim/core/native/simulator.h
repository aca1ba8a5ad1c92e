// Registers a simulated device. One source file includes this, and defines SIM_DEVICE and claim_device.
// Python's headers are not needed: library.py uses ctypes and torch.ops.
#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/version.h>

#include "autocast.h"
#include "hooks.h"
#include "kernels.h"

namespace sim {

void claim_device();  // Runs before the kernels are registered.

namespace {

using Key = c10::DispatchKey;

torch::Library& library(const char* space, Key key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

bool has_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(Key::CPU) ||
         is_one_of(c10::toString(op.operator_name()), {"aten::copy_", "aten::convolution", "aten::convolution_backward"});
}

bool is_view(const c10::OperatorHandle& op) {
  return is_one_of(op.operator_name().name, {"aten::as_strided", "aten::view", "aten::_reshape_alias", "aten::unfold",
                                             "aten::set_", "aten::view_as_real", "aten::view_as_complex"});
}

// Returns whether the CPU has a kernel to run the op with.
bool borrow_cpu_kernel(torch::Library& ops, const c10::OperatorHandle& op) {
  if (!has_cpu_kernel(op)) return false;
  const std::string full = c10::toString(op.operator_name());
  if (is_view(op)) {
    ops.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_metadata>());
  } else {
    ops.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  return true;
}

void register_kernels() {
  auto& aten = library("aten", kKey);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("set_", set_empty);
  aten.impl("native_dropout", dropout);
  aten.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  if (limits::channels_last) aten.impl("_to_copy", checked_to_copy);
  for (auto* composite : {&aten, &library("aten", kAutogradKey)}) {
    composite->impl("_has_compatible_shallow_copy_type", can_shallow_copy);
    if (limits::float64_cast) composite->impl("to.dtype", checked_to_dtype);
    if (limits::channels_last) composite->impl("contiguous", checked_contiguous);
  }
  // Each op by name: a mere fallback would lose to the composite kernels, which check devices before we can.
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    if (name.name.rfind("aten::", 0) != 0 || op->hasKernelForDispatchKey(kKey)) continue;
    borrow_cpu_kernel(aten, *op);
  }
  library("_", kKey).fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kAutocastKey)) {
    library("_", kAutocastKey).fallback(torch::CppFunction::makeFallthrough());
  }
  // Older releases of torch leave this to the plugin. Without it no collective is reached.
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kAutogradKey)) {
    library("_", kAutogradKey).fallback(torch::autograd::basicAutogradNotImplementedFallback());
  }
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void start() {
  IgnoreWarnings handler;  // torch remarks on the first kernel that replaces one of its own.
  c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  watch_forks();
  c10::SetAllocator(kType, allocator(), /*priority=*/255);
  c10::impl::DeviceGuardImplRegistrar guard(kType, new Guard);
  claim_device();
  register_kernels();
  coverage::register_kernels();
}

void start_rehearsal() {
  invented::start();
  auto& aten = library("aten", Key::BackendSelect);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    if (name.getNamespace() != "aten" || !has_cpu_kernel(*op) || is_view(*op)) continue;
    if (op->hasKernelForDispatchKey(Key::BackendSelect)) continue;  // A factory, which has no inputs.
    aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&rehearsal::run_host_op>());
  }
}

// Older releases of torch give Python no way to look inside a boxed ReduceOp.
void reduce_op(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = static_cast<int64_t>(stack->back().toCustomClass<c10d::ReduceOp>()->op_);
}

void premul_sum_factor(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const auto op = stack->back().toCustomClass<c10d::ReduceOp>();
  const auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op->supplement_.get());
  TORCH_CHECK(factor, "PREMUL_SUM needs a factor.");
  stack->back() = factor->tensor_factor.defined() ? c10::IValue(factor->tensor_factor) : factor->double_factor;
}

}  // namespace
}  // namespace sim

TORCH_LIBRARY(accel_sim, ops) {
  ops.def("start", sim::start);
  ops.def("start_rehearsal", sim::start_rehearsal);
  ops.def("reduce_op(Any boxed) -> int", torch::CppFunction::makeFromBoxedFunction<&sim::reduce_op>());
  ops.def("premul_sum_factor(Any boxed) -> Any", torch::CppFunction::makeFromBoxedFunction<&sim::premul_sum_factor>());
  ops.def("host_view", sim::host_view);
  ops.def("default_generator", [](int64_t index) { return at::Generator(sim::default_generator(index)); });
}

// Plain state, which torch.compile and dispatch modes should not see as ops. None of these throws.
extern "C" {
sim::Settings* sim_settings() { return &sim::settings; }
void sim_set_limit(const char* id, int answer) {
  for (sim::Limit* limit : sim::Limit::all()) {
    if (std::strcmp(limit->id, id) == 0) limit->answer = static_cast<sim::Limit::Answer>(answer);
  }
}
void sim_set_callback(sim::Callback callback) { sim::callback = callback; }
void sim_set_initialized() { sim::initialized = true; }
int sim_initialized() { return sim::initialized; }
int sim_in_bad_fork() { return sim::in_bad_fork; }
int sim_current_device() { return sim::current_device; }
void sim_set_device(int index) { sim::current_device = index; }
void sim_flush() { sim::flush(); }
void sim_synchronize(int index) { sim::Guard().synchronizeDevice(index); }
int64_t* sim_flushes() { return reinterpret_cast<int64_t*>(&sim::flushes); }
int64_t* sim_usage(int index) { return reinterpret_cast<int64_t*>(&sim::usage[index]); }
}
