"""Things that the hardware does silently, traced to the line that caused them."""

from __future__ import annotations

import atexit
import itertools
import linecache
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

from accel_sim.core.kinds import Hazard
from accel_sim.core.policy import Place, read_policy

# These parts of torch act on their own account. The rest merely carries out its caller's wishes.
_TORCH_LIBRARIES = tuple(
    f"torch.{name}"
    for name in (
        *("distributed.fsdp", "distributed.tensor", "distributed.checkpoint", "distributed.algorithms"),
        *("distributed.utils", "nn.parallel", "testing", "profiler"),
    )
)
_TORCH_FOLDER = os.path.join(torch.__path__[0], "")
_ACCEL = ("accel", "accel_backends")
_HANDING_ON = ("accel.tools.run.", "accel.tools.preflight.")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)
_SILENCING_COMMENT = re.compile(r"#\s*accel:\s*ignore\[([^\]]*)\]")
# Modules that ask for float64 where float32 loses nothing that matters, and that no user could fix.
_HARMLESS_FLOAT64 = (
    "torch.amp.grad_scaler",  # To invert its scale, a power of two.
    "deepspeed.runtime.zero.stage_1_and_2",  # These three, for the norm of the gradients.
    "deepspeed.runtime.zero.stage3",
    "deepspeed.runtime.utils",
)


class Finding(NamedTuple):
    name: str
    place: str
    message: str


class Blame(NamedTuple):
    """Who caused a hazard."""

    cause: Place  # The innermost code that acted on its own account.
    shown: Place  # The user's innermost line, or else the cause.
    is_ours: bool  # Whether the cause is the user's code or accel, as opposed to another library.


# Packages that only carry out what their callers ask. The machine adds its vendor's.
pass_through = {"torch", "accel_sim", "contextlib"}
on_new_run: list[Callable[[], object]] = []  # Each forgets what a check has counted so far.
_policy = read_policy()
_strict = _policy.strictness != "off"
_found: dict[tuple[str, str], Finding] = {}


def _module(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__", "")  # Code that torch generates has none.
    return str(name or ("torch" if frame.f_code.co_filename.startswith(_TORCH_FOLDER) else ""))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def is_user_frame(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    generated = ("<frozen", "<__array_function__")  # The second is NumPy's, before 1.25.
    installed = path.startswith((*_INSTALLED, *generated)) or "site-packages" in path or "dist-packages" in path
    return not installed and _package(frame) not in (*pass_through, *_ACCEL)


def callers() -> list[FrameType]:
    """The stack, innermost first, without the simulator or the tools that only hand a call on."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_traced_graph = frame.f_code.co_filename.startswith("<eval_with_key>")  # Its lines are not the user's.
        if not (is_traced_graph or _package(frame) == "accel_sim" or _module(frame).startswith(_HANDING_ON)):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _place(frame: FrameType) -> Place:
    return Place(_module(frame), frame.f_code.co_filename, frame.f_lineno or 0)


def blame(even_if_printing: bool = False) -> Blame | None:
    """Who is causing what happens now. None if it is nobody's doing."""
    frames = callers()
    if not even_if_printing and any(_module(frame) == "torch._tensor_str" for frame in frames):
        return None  # Printing a tensor selects and casts its values.
    acting = [
        frame for frame in frames if _package(frame) not in pass_through or _module(frame).startswith(_TORCH_LIBRARIES)
    ]
    if not acting:
        return None  # An autograd thread, repeating what the forward pass did.
    cause = acting[0]
    shown = next(filter(is_user_frame, acting), cause)
    is_ours = is_user_frame(cause) or _package(cause) in _ACCEL
    return Blame(_place(cause), _place(shown), is_ours)


def current_call() -> FrameType | None:
    """The frame of the outermost module that is running, or else of the function that the user's code called."""
    frames = callers()
    modules = [frame for frame in frames if frame.f_code.co_name == "_call_impl"]
    called = list(itertools.takewhile(lambda frame: not is_user_frame(frame), frames))
    return next(reversed(modules or called), None)


def _is_harmless(name: str, cause: Place) -> bool:
    if name not in ("float64", "double-cast"):
        return False
    # torch's scaler acts for its caller, so it is never the cause.
    return any(module in _HARMLESS_FLOAT64 for module in (cause.module, _module(callers()[0])))


def _has_silencing_comment(name: str, place: Place) -> bool:
    comment = _SILENCING_COMMENT.search(linecache.getline(place.file, place.line))
    return comment is not None and name in re.split(r"[,\s]+", comment[1])


def _raises(hazard: Hazard, blamed: Blame) -> bool:
    if hazard.advisory and not (_strict and _policy.strictness == "all"):
        return False
    return (_strict and blamed.is_ours) or any(map(blamed.cause.is_in, _policy.strict_libraries))


def report(hazard: Hazard, detail: str = "", blamed: Blame | None = None) -> None:
    """Record a hazard, or raise it if the policy says so. By default it is blamed on the code that is running."""
    # In a backward pass the line only says backward(), unless the caller has traced the hazard to its forward op.
    node = None if blamed else torch._C._current_autograd_node()
    blamed = blamed or blame()
    if blamed is None or _is_harmless(hazard.name, blamed.cause):
        return
    cause, shown = blamed.cause, blamed.shown
    if _policy.ignores(hazard.name, cause, shown):
        return
    if _has_silencing_comment(hazard.name, cause) or _has_silencing_comment(hazard.name, shown):
        return
    notes = [detail.removeprefix("aten::")] if detail else []
    if node:
        notes.append(f"in {node.name()}")
    if cause != shown:
        notes.append(f"inside {cause.module}")
    heading = f"{hazard.name} ({', '.join(notes)})" if notes else hazard.name
    message = f"{shown}: {heading}: {hazard.effect} Fix: {hazard.fix}"
    if _raises(hazard, blamed):
        raise RuntimeError(f"accel simulator, strict mode: {message}")
    # One line of the user's can lead to many places in a library, each with a fault of its own.
    _found.setdefault((f"{shown} {cause}", hazard.name), Finding(hazard.name, str(shown), message))


def take() -> list[Finding]:
    """The hazards recorded so far, which are then forgotten."""
    found = list(dict.fromkeys(_found.values()))
    _found.clear()
    return found


def start_run() -> None:
    """Read the policy again and forget all counts, as a new process would. Tests that share a process call this."""
    global _policy, _strict
    _policy = read_policy()
    _strict = _policy.strictness != "off"
    for forget in on_new_run:
        forget()


@atexit.register
def _print_all() -> None:
    if found := take():
        rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
        heading = f"accel simulator: {len(found)} hazard{'s' if len(found) > 1 else ''}{rank}"
        print("\n  ".join([heading, *(finding.message for finding in found)]), file=sys.stderr, flush=True)
