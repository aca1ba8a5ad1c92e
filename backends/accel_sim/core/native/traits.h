// What the checks need to know about an op, worked out from its name once and not on every call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>
#include <unordered_set>

#include "rules.h"

namespace sim {

// Ops whose Python numbers are inputs of a graph, not constants in it. Python fills this before any op runs.
inline std::unordered_set<std::string> scalar_inputs;

// What an op does with an input that carries a rounding error. See narrowing.h.
enum class OnError { kHides, kCarries, kMayCancel, kExposes };

struct Traits {
  explicit Traits(const c10::FunctionSchema& schema) {
    const std::string& name = schema.name();
    std::string base = name.substr(name.find("::") + 2);
    if (base.back() == '_') base.pop_back();  // The in-place form.

    copies = name == "aten::copy_";
    resizes = name == "aten::resize_";
    fills = is_one_of(name, {"aten::fill_", "aten::zero_", "aten::normal_", "aten::uniform_"});
    reads_value = is_one_of(base, {"_local_scalar_dense", "equal"});
    dynamic = is_one_of(base, {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive",
                               "unique_dim_consecutive"});
    waits = reads_value || dynamic || is_one_of(base, {"bincount", "repeat_interleave"});
    // A card may run one op per tensor where torch's optimizers give the simulator a foreach op.
    numbers_are_inputs = scalar_inputs.count(base) || base.rfind("_foreach_", 0) == 0;
    if (is_one_of(base, {"copy", "cat", "stack", "index", "index_select", "gather", "neg", "mean", "sum"})) {
      on_error = OnError::kCarries;
    }
    if (is_one_of(base, {"add", "sub"})) on_error = OnError::kMayCancel;
    if (is_one_of(base, {"sin", "cos", "tan", "remainder", "fmod", "floor", "ceil", "round", "trunc", "frac"})) {
      on_error = OnError::kExposes;
    }
    generator = schema.argumentIndexWithName("generator");
  }

  bool copies, resizes, reads_value;
  bool fills;    // It overwrites its first tensor, whatever that held.
  bool dynamic;  // The result's shape depends on the data.
  bool waits;    // The host waits for the stream, because it needs a value from it.
  bool numbers_are_inputs;
  OnError on_error = OnError::kHides;
  std::optional<int> generator;  // Which argument that is.
};

inline const Traits& traits_of(const c10::OperatorHandle& op) {
  thread_local auto* known = new std::unordered_map<c10::OperatorHandle, Traits>;
  return known->try_emplace(op, op.schema()).first->second;
}

}  // namespace sim
