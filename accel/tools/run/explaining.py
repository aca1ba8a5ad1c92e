"""Adding the line, the chip and a way round to an error that ends the script. Imports no torch."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from types import TracebackType

from accel.errors import AccelError
from accel.tools.run.callers import is_user_frame
from accel_backends import Backend, Limit, Refused, registry

# What cannot be bridged with the right values, or only in part.
REMEDIES = {
    Limit.OUT_OF_MEMORY: "Use a smaller batch, activation checkpointing, or more ranks with a sharded model.",
    Limit.COMPLEX: "Make it with torch.complex, torch.polar or torch.view_as_complex, which accel run bridges.",
    Limit.FLOAT16: "Choose bfloat16 or float32 in the script's options.",
    Limit.BFLOAT16: "Choose float16 or float32 in the script's options.",
    Limit.FLOAT8: "Turn float8 off in the script's options.",
    Limit.FLOAT64: "Where the precision matters, compute it on the host: x.cpu().double().",
    Limit.FLOAT64_CAST: "Where the precision matters, compute it on the host: x.cpu().double().",
    Limit.INT64_COPY: "Keep values beyond 32 bits on the host.",
    Limit.COPY_DIMENSIONS: "Merge neighbouring dimensions before permuting, or do it on the host.",
    Limit.UNSUPPORTED_DTYPE: "Cast its inputs to float32.",
    Limit.MISSING_CARD: "Start fewer processes, with --nproc or the script's own option.",
    Limit.SHARED_CARD: "Give each rank a card of its own.",
    Limit.FORK: 'Start processes with the "spawn" method, or before the first use of the device.',
}
_GENERAL_REMEDY = "`accel check` on this file shows what to write instead."


def install() -> None:
    previous = sys.excepthook

    def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        with contextlib.suppress(Exception):  # The script's own error matters more.
            if remedy := advice(error):
                print(f"accel run: {_place(error)}{remedy}", file=sys.stderr)

    sys.excepthook = explain


def _place(error: BaseException) -> str:
    lines = [
        f"{frame.f_code.co_filename}:{line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_frame(frame)
    ]
    # torch's spawn raises a child's error again, with its traceback as text.
    return lines[-1] if lines and "Traceback (most recent call last)" not in str(error) else ""


def advice(error: BaseException) -> str | None:
    if isinstance(error, AccelError):
        return None
    text = f"{type(error).__name__}: {error}"
    for other in registry.backends():
        if other.package and not other.is_installed() and _names(other, text):
            return (
                f"this script is written for {other.title}, and only CUDA's names are redirected. "
                "`accel check --fix` ports it to every device."
            )
    if "torch" not in sys.modules:
        return None
    from accel.device.binding import get_backend, hardware_name

    backend = get_backend()
    for limit in Limit:
        declarations = [each for each in backend.declarations(limit) if isinstance(each, Refused)]
        if any(_is_this(each, text) for each in declarations) and backend.find_limit(limit):
            return f"{hardware_name()} has the limit {limit.id}: {limit.action}. {REMEDIES.get(limit, _GENERAL_REMEDY)}"
    for limit in (Limit.FLOAT16, Limit.BFLOAT16, Limit.FLOAT8):  # The vendors' words for these are not known.
        if re.search(rf"(?i)(?<!b){limit.id}", text) and backend.find_limit(limit):
            return f"{hardware_name()} has the limit {limit.id}: {limit.action}. {REMEDIES[limit]}"
    return None


def _is_this(declaration: Refused, text: str) -> bool:
    if declaration.says:
        return declaration.says in text
    return declaration.error == "OutOfMemoryError" and declaration.error in text


def _names(backend: Backend, text: str) -> bool:
    """Whether an error is about the vendor's package, its ``torch.<name>`` or ``.<name>()``, or its device."""
    packages = "|".join(
        re.escape(each.partition(".")[0]) for each in (backend.package or "", *backend.related_packages)
    )
    device = rf"no attribute '{backend.name}'|device string: {backend.name}\b|(?i:\b{backend.name}\b)' (backend|device)"
    return bool(
        re.search(rf"No module named '({packages}|torch\.{backend.name})'|{device}|support for {backend.name}", text)
    )
