"""The codes of findings, and choosing among them."""

from collections.abc import Iterable

from accel.errors import ArgumentError
from accel_backends.registry import BUILT_IN

UNUSABLE_FILE = "AC001"  # An error rather than a finding, so it cannot be selected or silenced.

# Code for one vendor other than CUDA. Plugins share a code, so that settings mean the same with or without them.
VENDOR_CODES = {kind.finding_code: f"{kind().title.lower()}-only" for kind in BUILT_IN} | {"AC304": "vendor-only"}
CODES = {
    **VENDOR_CODES,
    "AC002": "bad-suppression",
    "AC101": "cuda-method",
    "AC102": "cuda-device",
    "AC103": "card-number",
    "AC104": "cuda-call",
    "AC105": "cuda-tensor-type",
    "AC106": "autocast",
    "AC107": "grad-scaler",
    "AC108": "cuda-seeding",
    "AC109": "cuda-guard",
    "AC110": "cuda-device-mask",
    "AC201": "collective-library",
    "AC202": "rank-from-cuda-count",
    "AC203": "ddp-device-ids",
    "AC204": "process-group-arguments",
    "AC205": "unsupported-collective",
    "AC206": "data-parallel",
    "AC207": "lost-gathered-write",
    "AC208": "inexact-reduction",
    "AC303": "cuda-only-package",
    "AC401": "float64",
    "AC402": "complex",
    "AC403": "channels-last",
    "AC404": "torch-compile",
    "AC405": "pin-memory",
    "AC406": "fused-with-scaler",
    "AC407": "device-generator",
    "AC408": "torchscript",
    "AC409": "low-precision-dtype",
    "AC501": "dynamic-shape",
    "AC502": "missing-mark-step",
}
DEFAULT = ("AC0", "AC1", "AC2", "AC3", "AC4")  # AC5 is about speed, not about whether the script is right.
# What other vendors refuse does not matter in a branch that only CUDA takes.
MOOT_ON_CUDA = ("AC203", "AC204", "AC205", "AC206", "AC208", "AC303", "AC4", "AC5")
IGNORE_GUARDS = ("AC207",)  # Bugs on every backend.


def matching(prefix: str) -> frozenset[str]:
    start = "AC" if prefix == "ALL" else prefix
    return frozenset(code for code in CODES if start and code.startswith(start))


def validate(prefixes: list[str], where: str) -> list[str]:
    for prefix in prefixes:
        if not matching(prefix):
            raise ArgumentError(f"{where} names {prefix!r}, which is no code. Use one such as AC101, AC1 or ALL.")
    return prefixes


def choose(select: Iterable[str], ignore: Iterable[str] = (), start: frozenset[str] = frozenset()) -> frozenset[str]:
    """Add to and take from ``start``. The longer prefix wins, and ``ignore`` wins a tie."""
    steps = [(prefix, False) for prefix in select] + [(prefix, True) for prefix in ignore]
    for prefix, ignored in sorted(steps, key=lambda step: (len(step[0].removeprefix("ALL")), step[1])):
        start = start - matching(prefix) if ignored else start | matching(prefix)
    return start
