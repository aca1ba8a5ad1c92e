// Runs any op on the CPU, over the device tensors' own memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <forward_list>

#include "coverage.h"
#include "device.h"
#include "graphs.h"
#include "memory.h"
#include "narrowing.h"
#include "random.h"
#include "rehearsal.h"
#include "rules.h"

namespace sim {

inline bool on_card(const at::Tensor& tensor) { return tensor.defined() && tensor.device().type() == kType; }

inline at::Tensor shaped_like(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj()) made._set_conj(true);
  if (like.is_neg()) made._set_neg(true);
  return made;
}

inline c10::Storage host_storage(const c10::Storage& card) {
  auto release = [](void* owner) { c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(owner)); };
  c10::DataPtr alias(card.mutable_data(), c10::Storage(card).unsafeReleaseStorageImpl(), release, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), card.nbytes(), std::move(alias), c10::GetCPUAllocator(), true};
}

inline at::Tensor on_host(const at::Tensor& card) {
  return shaped_like(card, host_storage(card.storage()), c10::DispatchKey::CPU);
}

inline void check_not_freed(const at::Tensor& tensor) {
  TORCH_CHECK(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                               tensor.storage_offset()) <= tensor.storage().nbytes(),
              "A tensor of shape ", tensor.sizes(), " was used after its storage was freed or shrunk.");
}

class HostCall {
 public:
  HostCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), name_(op.schema().name()), traits_(traits_of(op)), stack_(stack) {}

  void run() {
    const auto& formals = op_.schema().arguments();
    c10::IValue* arguments = stack_.data() + stack_.size() - formals.size();
    const c10::ArrayRef<c10::IValue> given(arguments, formals.size());
    coverage::check(op_, given);
    graphs::record(op_, traits_, given);
    for (size_t i = 0; i < formals.size(); ++i) {
      const auto* alias = formals[i].alias_info();
      arguments[i] = to_host(arguments[i], alias && alias->isWrite());
    }
    TORCH_CHECK(device_, name_, " reached the simulator with no device argument.");
    device_ = resolve(device_->index());
    check(arguments);
    if (const auto i = traits_.generator) {
      arguments[*i] = host_generator(arguments[*i].toOptional<at::Generator>(), *device_);
    }
    const auto suspect = narrowing::state.any ? take_suspect() : std::nullopt;
    compute(traits_.copies && arguments[2].toBool());
    carry_writes_back();
    for (auto result = stack_.end() - op_.schema().returns().size(); result != stack_.end(); ++result) {
      *result = to_card(*result);
    }
    if (suspect) follow(*suspect);
  }

 private:
  struct Argument {
    at::Tensor original, host;
    bool written, is_index;
  };
  struct Memory {
    c10::Storage card, host;
  };

  c10::IValue to_host(const c10::IValue& value, bool written, bool is_index = false) {
    if (value.isTensor()) return to_host(value.toTensor(), written, is_index);
    if (value.isDevice() && value.toDevice().type() == kType) {
      device_ = value.toDevice();
      return c10::Device(c10::kCPU);
    }
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, to_host(list.get(i), written, !value.isTensorList()));
    return list;
  }

  at::Tensor to_host(const at::Tensor& tensor, bool written, bool is_index) {
    if (!tensor.defined()) return tensor;
    at::Tensor host = tensor;
    if (on_card(tensor)) {
      if (device_ && !traits_.copies && *device_ != tensor.device()) {
        enforce(limits::two_cards, two_devices(name_, *device_, tensor.device()));
      }
      device_ = tensor.device();
      if (!traits_.resizes) check_not_freed(tensor);
      auto* memory = find(&Memory::card, tensor.storage());
      if (!memory) memory = &memories_.emplace_back(Memory{tensor.storage(), host_storage(tensor.storage())});
      host = shaped_like(tensor, memory->host, c10::DispatchKey::CPU);
      for (const Argument& earlier : arguments_) {  // Kernels compare identities, as in x.add_(x).
        if (earlier.original.is_same(tensor)) host = earlier.host;
      }
    }
    arguments_.push_back({tensor, host, written, is_index});
    return host;
  }

  Memory* find(c10::Storage Memory::*side, const c10::Storage& storage) {
    for (Memory& memory : memories_) {
      if ((memory.*side).unsafeGetStorageImpl() == storage.unsafeGetStorageImpl()) return &memory;
    }
    return nullptr;
  }

  void check(const c10::IValue* arguments) {
    count_op(name_);
    if (!traits_.copies || arguments_[0].host.dtype() != arguments_[1].host.dtype()) {
      for (const Argument& argument : arguments_) {
        if (on_card(argument.original)) check_kernel_dtype(argument.host.scalar_type(), name_);
      }
    }
    if (traits_.copies) {
      if (on_card(arguments_[1].original)) check_copy_from_card(arguments_[1].original);
      if (!on_card(arguments_[0].original)) return flush();
      return check_copy_to_card(arguments_[1].original, arguments[0].toTensor().scalar_type());
    }
    bool dynamic = traits_.dynamic;
    for (const Argument& argument : arguments_) {
      dynamic |= argument.is_index && argument.host.scalar_type() == c10::kBool;
      if (!on_card(argument.original) && !argument.is_index) {
        check_host_argument(argument.original, argument.written, *device_, name_);
      }
    }
    if (dynamic) enforce(limits::dynamic_shape, name_);
    if (traits_.reads_value) flush();
    waits_ = dynamic;
  }

  static transfers::Range range_of(const at::Tensor& host) {
    return {host.const_data_ptr(), at::detail::computeStorageNbytes(host.sizes(), host.strides(), host.itemsize())};
  }

  static bool is_pinned(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.numel() && transfers::is_pinned(tensor.const_data_ptr());
  }

  c10::Stream stream() const { return Guard().getStream(*device_); }

  // Runs the CPU's kernel, and tells transfers.h what the host would have waited for.
  void compute(bool non_blocking) {
    if (transfers::state.reports_waits && waits(non_blocking)) notify("wait", name_);
    std::forward_list<transfers::CardAccess> accesses;
    if (transfers::state.any_pending) {
      if (waits(non_blocking)) Guard().queryStream(stream());
      for (const Argument& argument : arguments_) {
        // A card reads a 0-dim operand's value on the host. Only a copy reads it later.
        if (is_pinned(argument.original) && (traits_.copies || argument.host.dim())) {
          accesses.emplace_front(range_of(argument.host));
        }
      }
    }
    const auto on_cpu = [&] { coverage::compute(op_, &stack_); };
    invented::rehearsing ? rehearsal::Call(op_, stack_, /*on_card=*/true).run(on_cpu) : on_cpu();
    if (!non_blocking) return;
    const at::Tensor& target = arguments_[0].original;
    if (is_pinned(target) && target.is_non_overlapping_and_dense()) transfers::start(range_of(target), stream());
  }

  bool waits(bool non_blocking) const {
    if (waits_ || traits_.waits) return true;
    // Moving data between the host and the card waits, unless it was asked not to and the card needs no staging.
    return std::any_of(arguments_.begin(), arguments_.end(), [&](const Argument& argument) {
      const at::Tensor& tensor = argument.original;
      if (on_card(tensor) || !tensor.numel() || (!traits_.copies && !tensor.dim())) return false;
      return !non_blocking || (argument.written && !is_pinned(tensor));
    });
  }

  // An input with a rounding error that this op passes on. Whatever the op overwrites is forgotten.
  std::optional<narrowing::Suspect> take_suspect() const {
    std::optional<narrowing::Suspect> suspect;
    for (const auto& [original, host, written, is_index] : arguments_) {
      if (!on_card(original)) continue;
      const bool passed_on = traits_.on_error != OnError::kHides && !(written && traits_.copies);
      if (passed_on && !suspect) suspect = narrowing::suspect_of(original, host);
      if (written) narrowing::forget(original);
    }
    return suspect;
  }

  void follow(const narrowing::Suspect& suspect) const {
    if (op_.schema().returns().size() != 1 || !stack_.back().isTensor()) return;
    const at::Tensor& result = stack_.back().toTensor();
    if (!on_card(result) || rehearsal::is_invented(result)) return;
    narrowing::follow(suspect, name_, traits_.on_error, result, on_host(result));
  }

  void carry_writes_back() {
    for (Memory& memory : memories_) {
      if (memory.host.data() == memory.card.data()) continue;
      memory.card.set_data_ptr_noswap(adopt(memory.host, memory.card.device()));
      memory.card.set_nbytes(memory.host.nbytes());
    }
    for (const auto& [original, host, written, is_index] : arguments_) {
      if (!written || !on_card(original)) continue;
      if (!find(&Memory::host, host.storage())) {  // A few kernels swap their output's storage.
        original.unsafeGetTensorImpl()->set_storage_keep_dtype(card_storage(host.storage()));
      }
      if (host.sizes() != original.sizes() || host.strides() != original.strides() ||
          host.storage_offset() != original.storage_offset()) {
        original.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
      if (traits_.resizes) continue;
      narrow(host, name_, traits_.copies ? Source{arguments_[1].host, arguments_[1].original.is_cpu()} : Source{});
    }
  }

  c10::Storage card_storage(const c10::Storage& host) {
    if (Memory* known = find(&Memory::host, host)) return known->card;
    c10::Storage card(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, *device_), allocator(), true);
    return memories_.emplace_back(Memory{card, host}).card;
  }

  c10::IValue to_card(const c10::IValue& value) {
    if (value.isTensorList()) {
      c10::List<at::Tensor> list;
      for (const at::Tensor& tensor : value.toTensorVector()) list.push_back(to_card(tensor).toTensor());
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    at::Tensor host = value.toTensor();
    for (const Argument& argument : arguments_) {
      if (argument.host.is_same(host)) return argument.original;
    }
    if (host.layout() != c10::kStrided || host.is_quantized() || host.is_nested()) notify("layout", name_);
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided && !host.is_quantized() && !host.is_nested(), name_,
                                " makes a sparse, nested or quantised tensor, which this device does not support.");
    if (host._is_zerotensor()) host = host.new_zeros(host.sizes());
    check_dtype(host.scalar_type());
    check_kernel_dtype(host.scalar_type(), name_);
    narrow(host, name_);
    return shaped_like(host, card_storage(host.storage()), kKey);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  const Traits& traits_;
  torch::jit::Stack& stack_;
  std::optional<c10::Device> device_;
  bool waits_ = false;
  c10::SmallVector<Argument, 4> arguments_;
  c10::SmallVector<Memory, 4> memories_;
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  rehearsal::Handling handling;
  HostCall(op, *stack).run();
}

// The CPU's view kernels only rearrange metadata, so they serve device tensors as they are.
inline void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  coverage::check(op, torch::jit::last(*stack, op.schema().arguments().size()));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  check_dtype(stack->back().toTensor().scalar_type());
}

}  // namespace sim
