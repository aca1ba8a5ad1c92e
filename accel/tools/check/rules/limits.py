"""Plain torch that Gaudi or Ascend refuses, changes silently or runs slowly. docs/simulator.md has the sources."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from accel.tools.check.findings import KEEP, Match
from accel.tools.check.guards import conditions
from accel.tools.check.rules.precision import SCALERS
from accel.tools.check.tree import Tree, argument, is_constant, last_name, text_of, unpacks
from accel.tools.check.values import device_argument, is_cpu, on_host

_FLOAT64 = (
    "AC401",
    "On a device, Gaudi holds float64 as float32 and Ascend's casts to it return float32, both silently.",
    "Move the tensor to the host first, as in `x.cpu().double()`, or use float32.",
)
_COMPLEX = (
    "AC402",
    "Gaudi has no complex tensors.",
    "Keep the real and imaginary parts apart (sin and cos for rotary embeddings), or compute on the host.",
)
_DTYPES = {
    **dict.fromkeys(("torch.float64", "torch.double"), _FLOAT64),
    **dict.fromkeys(("torch.complex64", "torch.complex128", "torch.cfloat", "torch.cdouble"), _COMPLEX),
}
_CASTS = {"double": _FLOAT64, "cfloat": _COMPLEX, "cdouble": _COMPLEX}
_REAL_FFT_HELPERS = ("fftfreq", "fftshift")


def _asks_first(tree: Tree, node: ast.AST) -> bool:
    """Whether the code is under ``if accel.supports(...)``."""
    return any(
        outcome and isinstance(test, ast.Call) and tree.resolve(test.func) == "accel.supports"
        for test, outcome in conditions(tree, node)
    )


def _stays_on_host(tree: Tree, call: ast.Call) -> bool:
    moved = isinstance(method := tree.parents[call], ast.Attribute) and tree.call_of(method)
    if moved and (last_name(moved) == "cuda" or ((target := device_argument(tree, moved)) and not is_cpu(target))):
        return False
    return on_host(tree, call)


def wide_types(tree: Tree) -> Iterator[Match]:
    for dotted, verdict in _DTYPES.items():
        for node in tree.uses(dotted):
            parent = tree.parents[node]
            if isinstance(parent, ast.keyword) and parent.arg in ("dtype", "torch_dtype"):
                parent = tree.parents[parent]
            elif last_name(parent) not in ("to", "type", "set_default_dtype"):
                continue
            if isinstance(parent, ast.Call) and not _stays_on_host(tree, parent) and not _asks_first(tree, node):
                yield Match(node, *verdict)
    for method, call in tree.method_calls(*_CASTS):
        if not (call.args or tree.resolve(method) or _stays_on_host(tree, call) or _asks_first(tree, call)):
            yield Match(method, *_CASTS[method.attr])


def complex_functions(tree: Tree) -> Iterator[Match]:
    # What these make on the host is as a rule a table, which then goes to the device.
    made = tree.calls("torch.polar", "torch.complex", "torch.view_as_complex")
    calls = [call for call in made if "cpu" not in map(last_name, ast.walk(call))]
    transforms = [node for dotted, node in tree.under("torch.fft") if not dotted.endswith(_REAL_FFT_HELPERS)]
    transforms += [
        call.func for call in tree.calls("torch.stft") if is_constant(argument(call, "return_complex"), True)
    ]
    calls += [call for call in map(tree.call_of, transforms) if call and not _stays_on_host(tree, call)]
    for call in calls:
        if not _asks_first(tree, call):
            yield Match(call.func, *_COMPLEX)


def layouts(tree: Tree) -> Iterator[Match]:
    for node in tree.uses("torch.channels_last", "torch.channels_last_3d"):
        parent = tree.parents[node]
        call = tree.parents[parent] if isinstance(parent, ast.keyword) else None
        if not isinstance(parent, ast.Compare) and last_name(call) != "is_contiguous":
            yield Match(node, "AC403", "Ascend refuses `channels_last`.", f"Remove it, or {KEEP.format('cuda')}.")


def compilers(tree: Tree) -> Iterator[Match]:
    for node in tree.uses("torch.compile"):
        call = tree.call_of(node)
        if not call and node not in getattr(tree.parents[node], "decorator_list", ()):
            continue
        backend = argument(call, "backend") if call else None
        if text_of(backend) in ("inductor", "hpu_backend") or not (backend or (call and unpacks(call))):
            reason = "Gaudi needs a compiler of its own in eager mode, and refuses any in lazy mode."
            yield Match(node, "AC404", reason, "Use `accel.compile(model)`, once the process has its device.")
    for node in tree.uses("torch.jit.script", "torch.jit.trace", "torch.jit.trace_module"):
        reason = "Intel lists TorchScript as unsupported on Gaudi."
        yield Match(node, "AC408", reason, "Use the plain function or module, or `accel.compile(model)`.")


def _tests_for_cpu(tree: Tree, node: ast.AST) -> bool:
    return any(is_cpu(part) for test, _ in conditions(tree, node) for part in ast.walk(test))


def pinning(tree: Tree) -> Iterator[Match]:
    nodes: list[ast.AST] = [method for method, call in tree.method_calls("pin_memory") if not call.args]
    for item in tree.keywords.get("pin_memory", ()):
        dotted = tree.resolve(getattr(tree.parents[item], "func", item)) or ""
        if is_constant(item.value, True) and dotted.startswith("torch.") and dotted.count(".") == 1:
            nodes.append(item)
    for node in nodes:
        if not _tests_for_cpu(tree, node):
            replacement = f"Remove it, use `DataLoader(pin_memory=True)`, or {KEEP.format('cuda')}."
            yield Match(node, "AC405", "Pinning a tensor raises where there is no accelerator.", replacement)


def fused_optimizers(tree: Tree) -> Iterator[Match]:
    scalers = [call for call in tree.calls(*SCALERS) if not is_constant(argument(call, "enabled"), False)]
    for item in tree.keywords.get("fused", ()) if scalers else ():
        if is_constant(item.value, True):
            reason = "Ascend's fused optimizers ignore the loss scaler's scale and overflow flag."
            yield Match(item, "AC406", reason, "Use `fused=not scaler.is_enabled()`, or leave it out.")


def generators(tree: Tree) -> Iterator[Match]:
    for call in tree.calls("torch.Generator"):
        if (device := argument(call, "device", 0)) and not is_cpu(device):
            replacement = "Draw on the host with `torch.Generator()`, and move the result."
            yield Match(call.func, "AC407", "Gaudi refuses a generator on the device.", replacement)
    for call in tree.calls("torch.random.fork_rng"):
        if argument(call, "devices", 0) is None and not unpacks(call):
            reason = "By default `fork_rng` visits every card, and Gaudi refuses any index but 0."
            yield Match(call.func, "AC407", reason, "Pass `devices=`, or use `accel.get_rng_state()`.")


def dynamic_shapes(tree: Tree) -> Iterator[Match]:
    for method, call in tree.method_calls("nonzero", "unique", "masked_select", "argwhere"):
        if (tree.resolve(method) or "torch.").startswith("torch.") and not on_host(tree, call):
            reason = f"The shape that `{method.attr}` returns depends on the data, so Gaudi compiles again and again."
            yield Match(method, "AC501", reason, "Use `torch.where` or `masked_fill`, or multiply by the mask.")


def unmarked_steps(tree: Tree) -> Iterator[Match]:
    if "mark_step" in tree.attributes or "mark_step" in tree.names:
        return
    for method, call in tree.method_calls("step"):
        stepped = last_name(call.args[0] if call.args else method.value).lower()
        if "optim" in stepped or stepped == "opt":
            reason = "In Gaudi's lazy mode the graph grows until a step is marked."
            yield Match(method, "AC502", reason, "Call `accel.mark_step()` after `backward()` and after `step()`.")
