"""What a rehearsal tells about one chip. docs/preflight.md describes these fields, which are the JSON's."""

from __future__ import annotations

import dataclasses
from dataclasses import field

ASSUMPTIONS = (
    "This is accel's simulator, not a card.",
    "The peak counts tensors. It leaves out kernels' workspaces, fragmentation, the collective library's buffers, "
    "the driver's share and skipped saves.",
    "Rank 0 stands for all: every other rank is taken to hold the same data and to choose a card of its own, and "
    "invented values never overflow.",
    "Only the batches of these steps were seen. A longer one needs more memory.",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    id: str
    place: str  # "file:line", or empty.
    what: str
    fix: str


@dataclasses.dataclass
class PerStep:
    host_fallbacks: int
    recompiles: int
    waits: int
    communicated_bytes: int
    communicated: dict[str, int]  # By collective.


@dataclasses.dataclass
class Report:
    chip: str
    runs: bool | None = None  # None if the rehearsal cannot tell, and `stopped` says why.
    fits: bool | None = None
    peak_bytes: int | None = None
    capacity_bytes: int | None = None
    hazards: list[Finding] = field(default_factory=list)
    stopped: Finding | None = None
    product: str = ""
    launch: str = "python"  # Or "accel run".
    ranks: int = 1
    steps: int = 0
    memory: dict[str, int] = field(default_factory=dict)
    peak_place: str = ""
    per_step: PerStep | None = None
    attention: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    invented: list[Finding] = field(default_factory=list)
    skipped_saves: list[Finding] = field(default_factory=list)
    traceback: str = ""
    seconds: float = 0
    host_peak_bytes: int | None = None


def size_text(count: int) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"
