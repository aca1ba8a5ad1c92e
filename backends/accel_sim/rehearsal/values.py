"""Noticing where the script acts on invented values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel_sim.rehearsal import native, record
from accel_sim.rehearsal.native import Op
from accel_sim.rehearsal.record import Finding, Where

_KINDS = {
    "control-flow": (
        "A branch was decided by invented values.",
        "Check whether the other branch needs more memory, or ops that were not tried.",
    ),
    "shape": (
        "A shape came from invented values. A mask of them mostly selects everything.",
        "Treat the peak and the recompiles as estimates.",
    ),
    "count": (
        "An invented whole number reached Python, where a shape or control flow may rest on it.",
        "If it is only logged, nothing does.",
    ),
    "routing": (
        "Expert routing, or another choice inside the model, rested on invented scores. Tokens were spread evenly.",
        "Real routing is uneven, so leave room for a busier expert or rank.",
    ),
    "read": ("An invented value reached Python.", "If it is only logged, nothing rests on it."),
    "too-large": (
        "A tensor was too large to compute, so its values are invented.",
        "If no other finding follows from it, nothing rests on them.",
    ),
}
# These check for overflows, and exchange sizes and settings between ranks. The report states both assumptions once.
_ROUTINE = (
    *("torch.amp.", "torch.optim.", "torch.nn.utils.", "torch.nn.parallel.", "torch.distributed.", "torch._tensor_str"),
    *("deepspeed.runtime.", "deepspeed.utils.", "deepspeed.comm.", "accelerate.", "transformers.trainer"),
    *("accel.distributed.", "accel.sharding.", "accel.ema.", "accel.training.stepper", "accel.training.engines"),
    *("accel.training.building", "accel.training.loss_scale"),
)
_PASSING_ON = ("torch.distributed.tensor.", "torch._tensor", "torch._ops", "torch._compile", "torch.utils._device")
_WHOLE = ("Byte", "Char", "Short", "Int", "Long")

_found: dict[tuple[str, Where], None] = {}
_allocations_at_last_read = -1


def findings() -> list[Finding]:
    return [Finding(kind, where, *_KINDS[kind]) for kind, where in _found]


def was_just_read() -> bool:
    """Whether the card has done nothing since an invented value reached the script."""
    return _allocations_at_last_read == native.allocations()


def _is_routine() -> bool:
    modules = map(record.module_of, record.frames())
    actor = next((name for name in modules if name == "torch._tensor_str" or not name.startswith(_PASSING_ON)), "")
    return actor.startswith(_ROUTINE)


@torch._dynamo.disable
def _note(kind: str) -> None:
    global _allocations_at_last_read
    if not _is_routine():
        _found[kind, record.here()] = None
        _allocations_at_last_read = native.allocations()


def _on_read(detail: str) -> None:
    op = Op.read(detail)
    if op.name == "aten::_local_scalar_dense":
        is_truth = op.dtype == "Bool" or _asking_truth
        _note("control-flow" if is_truth else "count" if op.dtype in _WHOLE else "read")
    else:
        _note("control-flow" if op.name == "aten::equal" else "shape")


def _on_choice(op: Op) -> None:
    if op.is_invented and record.depth_in_modules():
        _note("routing")


class _InventedFloat(float):
    """What ``loss.item()`` gives. It tells a comparison, which steers the script, from a value that is only logged."""

    __hash__ = float.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float.__float__(self),)


def _carrying(name: str) -> Callable[..., Any]:
    def method(*arguments: Any) -> Any:
        result = getattr(float, name)(*arguments)
        if type(result) is int:
            _note("count")
        return _InventedFloat(result) if type(result) is float else result

    return method


def _deciding(name: str) -> Callable[..., Any]:
    def method(*arguments: Any) -> Any:
        _note("control-flow")
        return getattr(float, name)(*arguments)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_InventedFloat, _method, _carrying(_method))
for _name in ("neg", "abs", "round", "int", "trunc", "floor", "ceil"):
    setattr(_InventedFloat, f"__{_name}__", _carrying(f"__{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "bool"):
    setattr(_InventedFloat, f"__{_name}__", _deciding(f"__{_name}__"))

_asking_truth = False


def _truth(original: Callable[[Tensor], bool], tensor: Tensor) -> bool:
    global _asking_truth
    _asking_truth = True
    try:
        return original(tensor)
    finally:
        _asking_truth = False


def _item(original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    value = original(tensor)
    return _InventedFloat(value) if type(value) is float and native.is_invented(tensor) else value


def _export(original: Callable[..., Any], tensor: Tensor, *arguments: Any, **options: Any) -> Any:
    """``tolist`` and ``numpy`` read the memory without any op."""
    result = original(tensor, *arguments, **options)
    if native.is_invented(tensor):
        _note("read" if tensor.is_floating_point() else "count")
        if isinstance(result, list) and tensor.dim() == 1 and tensor.is_floating_point():
            return list(map(_InventedFloat, result))
    return result


def _wrap(name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(Tensor, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return replacement(original, *arguments, **options)

    setattr(Tensor, name, method)


def install() -> None:
    native.on("invented-read", _on_read)
    native.on("too-large", lambda detail: _note("too-large"))
    native.watch(["aten::topk", "aten::argmax"], _on_choice)
    for name, replacement in {"__bool__": _truth, "item": _item, "tolist": _export, "numpy": _export}.items():
        _wrap(name, replacement)
