"""Recording what was redirected, for the list at exit, and refusing what cannot be."""

import atexit
import contextlib
import os
import sys
from typing import NoReturn

import torch

from accel.device.binding import get_backend
from accel.errors import AccelError, DeviceError
from accel.launch import ranks
from accel.tools.run.callers import user_line

_PLACES_SHOWN = 4
_START_FOLDER = os.path.join(os.getcwd(), "")
_places: dict[str, dict[tuple[str, int], None]] = {}
_rank = 0

os.register_at_fork(after_in_child=_places.clear)


def record(what: str) -> None:
    if not torch.compiler.is_dynamo_compiling():  # Reading frames would split the graph.
        _places.setdefault(what, {})[user_line()] = None


def note_rank(rank: int) -> None:
    """A spawned process knows its rank only from the group, which is gone by the time it exits."""
    global _rank
    _rank = rank


def refuse(what: str, remedy: str, error: type[DeviceError] = DeviceError) -> NoReturn:
    raise error(f"{_shown(*user_line())}: {what} has no equivalent on {get_backend().name}. {remedy}")


def _shown(path: str, line: int) -> str:
    return f"{path.removeprefix(_START_FOLDER)}:{line}"


@atexit.register
def _print_all() -> None:
    with contextlib.suppress(AccelError):
        if ranks.rank():
            return
    if _rank or not _places:
        return
    backend = get_backend()
    lines = [f"accel run: redirected to {backend.name}"]
    for what, places in _places.items():
        shown = [_shown(*place) for place in list(places)[:_PLACES_SHOWN]]
        more = f" and {len(places) - len(shown)} more" if len(places) > len(shown) else ""
        lines.append(f"{what}: {', '.join(shown)}{more}")
    mask = backend.visible_devices_variable
    if mask and mask not in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
        lines.append(f"CUDA_VISIBLE_DEVICES had no effect. Choose cards with {mask}.")
    if torch.backends.cudnn.deterministic and not torch.are_deterministic_algorithms_enabled():
        lines.append("cudnn.deterministic had no effect. Call torch.use_deterministic_algorithms(True).")
    print("\n  ".join(lines), file=sys.stderr, flush=True)
