"""The simulator at real size, for ``accel preflight``: weights have shapes and invented values, and one rank plays all.

native/rehearsal.h decides what is computed. Importing this imports torch, which must be simulating a chip.
"""

from collections.abc import Callable
from typing import NoReturn

import torch

from accel_sim.rehearsal import activity, joining, memory, native, peers, record, shapes, steps, values, weights

__all__ = ["activity", "joining", "memory", "native", "record", "start", "steps", "values"]


def start(refuse: Callable[[str], NoReturn]) -> None:
    """Nothing undoes this. ``refuse`` ends the process, and is given why a rehearsal cannot answer."""
    record.on_refusal = refuse
    for part in (shapes, weights, peers, joining, values, activity, memory):
        part.install()
    torch.ops.accel_sim.start_rehearsal()
