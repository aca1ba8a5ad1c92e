// During a rehearsal, decides whether an op is computed or only given the shapes of its results.
//
// An op on real values is computed. What comes from an invented value is invented too, and is computed only while all
// its tensors are small. Otherwise rehearsal/shapes.py describes the results, once for each distinct call.
// Every tensor here is on the host: a card's are host views by now.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "coverage.h"
#include "invented.h"
#include "traits.h"

namespace sim::rehearsal {

// Indices and masks keep their values for longer, because shapes come from them.
constexpr int64_t kLargeFloats = 1 << 14, kLargeIntegers = 1 << 22;
constexpr int64_t kMostRealBytes = 1 << 28;  // Of a tensor that a card makes from smaller ones.
constexpr auto kPythonKey = c10::DispatchKey::TESTING_ONLY_GenericMode;  // No op has a kernel of its own there.

// Python fills these before any op runs.
inline std::unordered_set<std::string> watched;        // It is told of each call.
inline std::unordered_set<std::string> never_computed;  // From invented values, however few.

inline thread_local bool is_handling_op = false;  // Then the ops that a kernel calls are its own business.
inline thread_local bool answer = false;          // Python's, to the last event.
inline thread_local bool discards_values = false;  // Whatever is computed now will only meet invented values.

class Handling {
 public:
  Handling() : before_(std::exchange(is_handling_op, true)) {}
  ~Handling() { is_handling_op = before_; }

 private:
  bool before_;
};

inline bool is_large(int64_t count, c10::ScalarType dtype) {
  return count >= (c10::isIntegralType(dtype, /*includeBool=*/true) ? kLargeIntegers : kLargeFloats);
}
inline bool is_large(const at::Tensor& tensor) { return is_large(tensor.numel(), tensor.scalar_type()); }
inline bool is_invented(const at::Tensor& tensor) { return tensor.has_storage() && invented::is(tensor.storage()); }

inline bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

// Adds all that an op's shapes can depend on, apart from the values in its tensors.
inline void describe(const c10::IValue& value, std::string& text) {
  const auto add = [&](auto number) { text.append(reinterpret_cast<const char*>(&number), sizeof number); };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add('T'), add(tensor.scalar_type()), add(tensor.dim()), add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) add(tensor.size(dim)), add(tensor.stride(dim));
  } else if (value.isList()) {
    add('L'), add(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) describe(item, text);
  } else if (value.isInt()) {
    add('I'), add(value.toInt());
  } else if (value.isDouble()) {
    add('D'), add(value.toDouble());
  } else if (!value.isGenerator()) {
    text += c10::str(value);
  }
}

// Python describes a large result with a meta tensor, and a small one with a host tensor of invented values.
inline c10::IValue made_from(const c10::IValue& pattern) {
  if (pattern.isTensorList()) {
    c10::List<at::Tensor> list;
    for (const c10::IValue& item : pattern.toListRef()) list.push_back(made_from(item).toTensor());
    return list;
  }
  if (!pattern.isTensor() || !pattern.toTensor().defined()) return pattern;
  const at::Tensor& like = pattern.toTensor();
  at::Tensor made = at::detail::empty_strided_cpu(like.sizes(), like.strides(), like.scalar_type());
  return like.is_meta() ? made : made.copy_(like);
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool on_card)
      : op_(op), name_(op.schema().name()), traits_(traits_of(op)), stack_(stack), on_card_(on_card) {
    const auto& formals = op.schema().arguments();
    arguments_.assign(stack.end() - formals.size(), stack.end());
    for (size_t i = 0; i < formals.size(); ++i) {
      const bool written = formals[i].alias_info() && formals[i].alias_info()->isWrite();
      for_each_tensor(arguments_[i], [&](const at::Tensor& tensor) {
        any_invented_ |= is_invented(tensor);
        any_large_ |= is_large(tensor);
        if (written) written_.push_back(tensor);
      });
    }
  }

  template <class Compute>
  void run(Compute compute) {
    if (watched.count(name_) && (on_card_ || any_invented_)) tell("watched");
    const bool is_real = !any_invented_ && !(discards_values && any_large_) && !would_be_too_large() && !makes_weights();
    if (is_real) return zeroes_for_free() ? void() : compute();
    if (any_invented_ && (traits_.waits || selects_by_invented_mask())) tell("invented-read");
    const bool too_large = any_large_ || is_large(broadcast_count(), c10::kByte);
    if (!traits_.resizes && (too_large || never_computed.count(name_))) {
      skip();
    } else {
      compute();
    }
    for (const at::Tensor& tensor : written_) settle(tensor);
    for (const c10::IValue& result : torch::jit::last(stack_, op_.schema().returns().size())) {
      for_each_tensor(result, [&](const at::Tensor& tensor) { settle(tensor); });
    }
  }

 private:
  // Gives the op, whether it has an invented input, and its first tensor's dtype and shape.
  void tell(const char* event) const {
    const at::Tensor* first = coverage::first_tensor(arguments_);
    if (first) notify(event, c10::str(name_, "|", any_invented_, "|", first->scalar_type(), "|", first->sizes()));
  }

  int64_t broadcast_count() const {
    if (!op_.hasTag(at::Tag::pointwise)) return 0;
    c10::SmallVector<int64_t, 8> sizes;  // From the last dimension. The kernel says if they do not fit.
    for (const c10::IValue& argument : arguments_) {
      if (!argument.isTensor() || !argument.toTensor().defined()) continue;
      const at::Tensor& tensor = argument.toTensor();
      sizes.resize(std::max<size_t>(sizes.size(), tensor.dim()), 1);
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) sizes[dim] = std::max(sizes[dim], tensor.size(-1 - dim));
    }
    return c10::multiply_integers(sizes);
  }

  bool is_zero_fill() const {
    if (name_ == "aten::zero_") return true;
    return name_ == "aten::fill_" && arguments_[1].isScalar() && arguments_[1].toScalar().equal(0);
  }

  // Such as the mask of a very long sequence. The user's data is never this: it is not made from something smaller.
  bool would_be_too_large() const {
    if (!on_card_ || traits_.resizes || is_zero_fill()) return false;
    const bool has_result = written_.empty() || traits_.copies || traits_.fills;
    const int64_t bytes = written_.empty() ? broadcast_count() * sizeof(float) : written_[0].nbytes();
    if (!has_result || bytes <= kMostRealBytes) return false;
    int64_t largest_input = 0;
    for (size_t i = written_.size(); i < arguments_.size(); ++i) {
      for_each_tensor(arguments_[i], [&](const at::Tensor& tensor) {
        largest_input = std::max<int64_t>(largest_input, tensor.storage().nbytes() / tensor.itemsize());
      });
    }
    const bool is_too_large = (written_.empty() ? broadcast_count() : written_[0].numel()) > largest_input;
    if (is_too_large) tell("too-large");
    return is_too_large;
  }

  // Whether this initialises or loads a weight, or an optimizer's state. Only the Python stack can say.
  bool makes_weights() const {
    if (!(traits_.fills || traits_.copies) || !is_large(written_[0]) || !written_[0].is_floating_point()) return false;
    answer = false;
    notify("large-write", name_);
    return answer;
  }

  bool zeroes_for_free() {
    if (!is_zero_fill() || !fills_its_storage(written_[0]) || !invented::drop_values(written_[0].storage())) return false;
    torch::jit::drop(stack_, arguments_.size());
    stack_.push_back(written_[0]);
    return true;
  }

  bool selects_by_invented_mask() const {
    bool found = false;
    if (name_ != "aten::index") return false;
    for_each_tensor(arguments_[1], [&](const at::Tensor& index) {
      found |= index.scalar_type() == c10::kBool && is_invented(index);
    });
    return found;
  }

  // Each result is either a pattern, or the number of the written tensor that it is.
  struct Result {
    c10::IValue pattern;
    std::optional<size_t> written;
  };

  void skip() {
    thread_local auto* known = new std::unordered_map<std::string, std::vector<Result>>;
    std::string call = name_ + op_.schema().overload_name();
    for (const c10::IValue& argument : arguments_) describe(argument, call);
    if (const auto found = known->find(call); found != known->end()) {
      torch::jit::drop(stack_, arguments_.size());
      return push(found->second);
    }
    op_.redispatchBoxed(c10::DispatchKeySet(kPythonKey), &stack_);
    const bool holds_for_every_such_call = answer;
    std::vector<Result> results;
    for (c10::IValue& value : torch::jit::pop(stack_, op_.schema().returns().size())) {
      const auto is_it = [&](const at::Tensor& tensor) { return value.isTensor() && tensor.is_same(value.toTensor()); };
      const auto written = std::find_if(written_.begin(), written_.end(), is_it);
      results.push_back(written == written_.end() ? Result{value} : Result{{}, written - written_.begin()});
    }
    push(results);
    if (holds_for_every_such_call) known->emplace(std::move(call), std::move(results));
  }

  void push(const std::vector<Result>& results) {
    for (const Result& result : results) {
      stack_.push_back(result.written ? c10::IValue(written_[*result.written]) : made_from(result.pattern));
    }
  }

  void settle(const at::Tensor& tensor) const {
    if (!tensor.has_storage() || !tensor.is_cpu()) return;
    if (is_large(tensor) || traits_.resizes) {
      // The rest of a storage may be the user's data.
      if (!is_invented(tensor) && fills_its_storage(tensor)) invented::drop_values(tensor.storage());
    } else if (tensor.is_floating_point() && tensor.itemsize() > 1 && !is_spread_out(tensor)) {
      at::Tensor(tensor).nan_to_num_(1, 1, -1);  // Or an invented overflow would skip the optimizer's step.
    }
    invented::mark(tensor.storage());
  }

  static bool is_spread_out(const at::Tensor& tensor) { return c10::multiply_integers(tensor.strides()) == 0; }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  const Traits& traits_;
  torch::jit::Stack& stack_;
  const bool on_card_;
  c10::SmallVector<c10::IValue, 8> arguments_;
  c10::SmallVector<at::Tensor, 4> written_;
  bool any_invented_ = false, any_large_ = false;
};

// Weights are built on the host, so its ops come here too. BackendSelect is the last stop before every kernel.
inline void run_host_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (is_handling_op || keys.highestPriorityTypeId() != c10::DispatchKey::CPU) return op.redispatchBoxed(keys, stack);
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  Handling handling;
  Call(op, *stack, /*on_card=*/false).run([&] { op.redispatchBoxed(keys, stack); });
}

}  // namespace sim::rehearsal

extern "C" {
void sim_watch_op(const char* op) { sim::rehearsal::watched.insert(op); }
void sim_never_compute(const char* op) { sim::rehearsal::never_computed.insert(op); }
void sim_discard_values(int on) { sim::rehearsal::discards_values = on; }
void sim_answer(int answer) { sim::rehearsal::answer = answer; }
int sim_is_large(int64_t count, int is_float) { return sim::rehearsal::is_large(count, is_float ? c10::kFloat : c10::kInt); }
int sim_is_invented(const c10::TensorImpl* tensor) { return tensor->has_storage() && sim::invented::is(tensor->storage()); }
int64_t sim_written_at(const c10::TensorImpl* tensor) { return sim::invented::written_at(tensor->storage()); }
int sim_storage_users(const c10::TensorImpl* tensor) { return tensor->storage().use_count(); }
void sim_invent(const c10::TensorImpl* tensor, int drops_values) {
  if (drops_values) sim::invented::drop_values(tensor->storage());
  sim::invented::mark(tensor->storage());
}
}
