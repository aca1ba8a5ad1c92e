"""What accel's tools may ask about the simulator. Needs no torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from accel_sim.core import discovery
from accel_sim.core.config import is_strict, real_stack, release_text
from accel_sim.core.discovery import chip_names

__all__ = [
    "Setup",
    "chip_names",
    "default_chips",
    "find_setup",
    "is_strict",
    "process_variables",
    "real_stack",
    "why_cannot_simulate",
]


class Setup(NamedTuple):
    chip: str  # A value for ACCEL_SIMULATE.
    device_type: str
    variables: Mapping[str, str]  # The vendor's own, which work on real cards too.
    mask_variable: str | None = None


@functools.cache
def find_setup(name: str) -> Setup | None:
    """What a chip or a device type stands for, with or without a suffix that its vendor has for a mode."""
    for vendor in discovery.vendors():
        for chip in (vendor.device_type, *vendor.chips):
            for suffix in {"", *vendor.variants}:
                if name == (f"{chip}-{suffix}" if suffix else chip):
                    return Setup(chip, vendor.device_type, dict(vendor.variants.get(suffix, {})), vendor.mask_variable)
    return None


def default_chips() -> list[str]:
    """Each vendor's usual chip."""
    return [next(iter(vendor.chips)) for vendor in discovery.vendors()]


@functools.cache
def process_variables() -> tuple[str, ...]:
    """The simulator's and the vendors' variables that a new job must not inherit."""
    return ("ACCEL_SIMULATE_ANNOUNCED", *(name for vendor in discovery.vendors() for name in vendor.process_variables))


def why_cannot_simulate(name: str | None) -> str | None:
    """Why this environment cannot simulate the chip called ``name``, if it cannot."""
    from importlib import metadata

    found = discovery.find_chip(name) if name else None
    if found is None:
        return None
    if stack := real_stack():
        return f"{stack}, so nothing can be simulated. --accel-hardware runs marked tests on the cards."
    vendor, version = found[0], metadata.version("torch")
    if not vendor.oldest_torch or tuple(map(int, version.split(".")[:2])) >= vendor.oldest_torch:
        return None
    needs = f"simulating {vendor.title} needs torch {release_text(vendor.oldest_torch)} or later"
    if vendor.built_in:
        return f"{needs}, and this is torch {version}"
    return f"{needs}, since torch {version} keeps the name {vendor.device_type!r} for the real device"
