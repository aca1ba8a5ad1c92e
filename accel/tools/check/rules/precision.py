"""Autocast and loss scaling."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from accel.tools.check.findings import DEVICE_TYPE, Argument, Fix, Match, Replace, SetArguments
from accel.tools.check.tree import Tree, is_constant, text_of, unpacks
from accel.tools.check.values import is_cpu

_CUDA_AUTOCAST = ("torch.cuda.amp.autocast", "torch.cuda.amp.autocast_mode.autocast")
_AUTOCAST = ("torch.autocast", "torch.amp.autocast", "torch.amp.autocast_mode.autocast")
_CUDA_SCALER = ("torch.cuda.amp.GradScaler", "torch.cuda.amp.grad_scaler.GradScaler")
_SCALER = ("torch.GradScaler", "torch.amp.GradScaler", "torch.amp.grad_scaler.GradScaler")
SCALERS = (*_CUDA_SCALER, *_SCALER, "torch.npu.amp.GradScaler", "torch_npu.npu.amp.GradScaler", "accel.grad_scaler")
_SCALER_OPTIONS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")
_HALF = ("torch.float16", "torch.half")
_UNPACKED = "its arguments are not spelt out"


def _named(call: ast.Call, parameters: tuple[str, ...]) -> dict[str, ast.expr]:
    return {**dict(zip(parameters, call.args, strict=False)), **{item.arg or "": item.value for item in call.keywords}}


def _by_keyword(given: dict[str, ast.expr]) -> list[Argument]:
    return [Argument(value, name) for name, value in given.items()]


def autocasts(tree: Tree) -> Iterator[Match]:
    calls = {call: _named(call, ("enabled", "dtype", "cache_enabled")) for call in tree.calls(*_CUDA_AUTOCAST)}
    calls |= {
        call: _named(call, ("device_type", "dtype", "enabled", "cache_enabled")) for call in tree.calls(*_AUTOCAST)
    }
    other_dtypes = any(tree.uses("torch.set_autocast_dtype", "torch.set_autocast_gpu_dtype")) or any(
        "dtype" in given and tree.resolve(given["dtype"]) not in _HALF for given in calls.values()
    )
    for call, given in calls.items():
        legacy = tree.resolve(call.func) in _CUDA_AUTOCAST
        device = given.pop("device_type", None)
        if legacy or text_of(device) == "cuda":
            tree.claim(call.func, *([device] if device else []))
            yield _cuda_autocast(tree, call, given, device, other_dtypes)
        elif "dtype" not in given and not unpacks(call) and not text_of(device):
            enabled = given.get("enabled")
            if not is_constant(enabled, False):
                reason = "With no dtype, autocast is float16 on CUDA and Ascend but bfloat16 on Gaudi and the CPU."
                yield Match(call.func, "AC106", reason, "Pass `dtype=`, or use `accel.autocast()`.")


def _cuda_autocast(
    tree: Tree, call: ast.Call, given: dict[str, ast.expr], device: ast.expr | None, other_dtypes: bool
) -> Match:
    dtype, off = given.get("dtype"), is_constant(given.get("enabled"), False)
    held = _UNPACKED if unpacks(call) else None
    if device and not off and (dtype is None or is_constant(dtype, None)) and (dtype or other_dtypes):
        held = "it takes its dtype from the autocast around it"
    half = [] if dtype or off else [Argument("torch.float16", "dtype")]
    entered = isinstance(tree.parents[call], ast.withitem)
    # accel.autocast takes the card at once, and refuses the bfloat16 that torch emulates on older GPUs.
    if entered and "cache_enabled" not in given and (dtype is None or tree.resolve(dtype) in _HALF):
        shown = "accel.autocast(enabled=False)" if off else "accel.autocast(dtype=torch.float16)"
        edits: tuple[Replace | SetArguments, ...] = (
            Replace(call.func, "accel.autocast"),
            SetArguments(call, (*half, *_by_keyword(given))),
        )
    else:
        shown = f"torch.autocast({DEVICE_TYPE}, dtype=...)"
        if device and not half:
            edits = (Replace(device, DEVICE_TYPE),)
        else:
            arguments = Argument(DEVICE_TYPE), *half, *_by_keyword(given)
            edits = (Replace(call.func, "torch.autocast"), SetArguments(call, arguments))
    reason = "This autocast has no effect on other devices."
    return Match(call.func, "AC106", reason, f"Use `{shown}`.", Fix(edits, looks_earlier=True), held)


def scalers(tree: Tree) -> Iterator[Match]:
    tested = any(not tree.call_of(use) and not tree.in_annotation(use) for use in tree.uses(*_CUDA_SCALER))
    for call in tree.calls(*_CUDA_SCALER, *_SCALER):
        legacy = tree.resolve(call.func) in _CUDA_SCALER
        given = _named(call, _SCALER_OPTIONS if legacy else ("device", *_SCALER_OPTIONS))
        device = given.pop("device", None)
        if is_cpu(device):
            continue
        tree.claim(call.func)
        if device and text_of(device) != "cuda":
            reason = "torch's own scaler misses the overflows of Ascend chips that saturate."
            yield Match(call.func, "AC107", reason, "Use `accel.grad_scaler(dtype)`.")
            continue
        tree.claim(*([device] if device else []))
        arguments = _by_keyword(given) + ([] if "enabled" in given else [Argument("True", "enabled")])
        edits = Replace(call.func, "accel.grad_scaler"), SetArguments(call, tuple(arguments))
        held = _UNPACKED if unpacks(call) else "the file relies on the scaler's class" if legacy and tested else None
        reason = "This scaler turns itself off on other devices, where float16 gradients then underflow."
        replacement = f"Use `accel.grad_scaler(enabled={'...' if 'enabled' in given else 'True'})`."
        yield Match(call.func, "AC107", reason, replacement, Fix(edits, looks_earlier=True), held)
