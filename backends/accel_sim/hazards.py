"""Things that the hardware does silently, traced to the line that caused them."""

from __future__ import annotations

import atexit
import os
import site
import sys
import sysconfig
from types import FrameType

from accel_sim import config

# Each is what happens, then the fix.
_KINDS = {
    "float64": (
        "Gaudi holds float64 tensors as float32, whatever their dtype says.",
        "Use float32, or do this on the CPU.",
    ),
    "double-cast": ("On Ascend, a cast to float64 returns float32.", "Use .cpu().double(), or stay in float32."),
    "int64": (
        "An int64 value overflowed, because this Gaudi mode holds int64 in 32 bits.",
        "Keep large counts in Python ints or on the CPU.",
    ),
    "reduce-through-fp32": (
        "Gaudi reduces this dtype through float32, so integers above 2**24 come back rounded.",
        "Use accel.all_reduce(), or all_gather and add.",
    ),
    "mixed-devices": (
        "Gaudi's lazy mode copied a CPU tensor to the card unasked. Every other mode and vendor raises.",
        "Move the tensor with .to(device).",
    ),
    "dynamic-shape": (
        "This op's shape depends on its data, so Gaudi waits for the card and recompiles what follows.",
        "Use torch.where or masked_fill, or multiply by the mask.",
    ),
    "mark-step": (
        "Gaudi's lazy graph was never run, so it grows from step to step.",
        "Call accel.mark_step() after backward() and after optimizer.step().",
    ),
    "step-closure": (
        "In Gaudi's eager mode add_step_closure() never runs its closure.",
        "Call the function yourself.",
    ),
    "fused-gradients": (
        "NpuFusedAdamW reads the gradient tensors of its first step, and a parameter now has another.",
        "Clear gradients with optimizer.zero_grad(), not model.zero_grad().",
    ),
    "fused-scaler": (
        "Ascend's fused optimizers ignore a GradScaler's scale and overflow flag.",
        "Leave fused=True out when using a scaler.",
    ),
}
# These parts of torch act on their own account. The rest merely carries out its caller's wishes.
_TORCH_LIBRARIES = tuple(
    f"torch.{name}"
    for name in (
        *("distributed.fsdp", "distributed.tensor", "distributed.checkpoint", "distributed.algorithms"),
        *("distributed.utils", "nn.parallel", "testing", "profiler"),
    )
)
_PASS_THROUGH = ("torch", "accel_sim", "torch_npu", "habana_frameworks", "contextlib")
_ACCEL = ("accel", "accel_backends")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)

_strict = config.is_strict()
_found: dict[tuple[str, str], str] = {}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    installed = path.startswith((*_INSTALLED, "<frozen")) or "site-packages" in path or "dist-packages" in path
    return _module(frame).partition(".")[0] not in (*_PASS_THROUGH, *_ACCEL) and not installed


def report(kind: str, detail: str = "") -> None:
    """Record a hazard. In strict mode, raise if the user's code or accel is the cause."""
    frames, frame = [], sys._getframe(1)
    while frame is not None:
        if not _module(frame).startswith("accel.tools.run."):  # `accel run` only hands a call on.
            frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    if any(_module(frame) == "torch._tensor_str" for frame in frames):
        return  # Printing a tensor selects and casts its values.
    direct = next((_module(frame) for frame in frames if not _module(frame).startswith("accel_sim")), "")
    if direct == "torch.amp.grad_scaler":
        return  # It inverts its scale through float64, which loses nothing.
    actors = [
        frame
        for frame in frames
        if _module(frame).partition(".")[0] not in _PASS_THROUGH or _module(frame).startswith(_TORCH_LIBRARIES)
    ]
    if not actors:
        return  # An autograd thread, repeating what the forward pass did.
    cause, line = actors[0], next(filter(_is_users, actors), actors[0])
    place = f"{line.f_code.co_filename}:{line.f_lineno}"
    what, fix = _KINDS[kind]
    notes = [detail.removeprefix("aten::")] if detail else []
    notes += [f"inside {_module(cause)}"] if cause is not line else []
    message = f"{place}: {kind}{' (' + ', '.join(notes) + ')' if notes else ''}: {what} Fix: {fix}"
    if _strict and (_is_users(cause) or _module(cause).partition(".")[0] in _ACCEL):
        raise RuntimeError(f"accel simulator, strict mode: {message}")
    _found.setdefault((place, kind), message)


@atexit.register
def _print_all() -> None:
    if _found:
        rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        heading = f"accel simulator: {len(_found)} hazard{'s' if len(_found) > 1 else ''}{rank}"
        print("\n  ".join([heading, *_found.values()]), file=sys.stderr, flush=True)
