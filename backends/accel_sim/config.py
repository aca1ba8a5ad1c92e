"""The chips that can be simulated, and the variables that choose one. Needs no torch."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from accel_hooks.flags import read_flag


class Refusal(SystemExit):
    """The simulator cannot start.

    torch would bury an ordinary exception under advice to turn autoloading off, which runs the script unsimulated.
    """

    def __init__(self, message: str) -> None:
        super().__init__(f"accel simulator: {message}")


class Chip(NamedTuple):
    vendor: str
    product: str
    gibibytes: int
    first_generation: bool = False

    @property
    def is_gaudi(self) -> bool:
        return self.vendor == "gaudi"

    @property
    def device_type(self) -> str:
        return "hpu" if self.is_gaudi else "npu"


CHIPS = {
    "gaudi1": Chip("gaudi", "GAUDI", 32, first_generation=True),
    "gaudi2": Chip("gaudi", "GAUDI2", 96),
    "gaudi3": Chip("gaudi", "GAUDI3", 128),
    "ascend910a": Chip("ascend", "Ascend910A", 32, first_generation=True),
    "ascend910b": Chip("ascend", "Ascend910B3", 64),
}
CHIPS.update(hpu=CHIPS["gaudi2"], npu=CHIPS["ascend910b"])
PACKAGES = {"gaudi": "habana_frameworks.torch", "ascend": "torch_npu"}
VENDORS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "vendors")
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}
_MAX_DEVICES = 64


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def chosen_chip() -> Chip:
    name = _variable("ACCEL_SIMULATE")
    if name.lower() not in CHIPS:
        raise Refusal(f"ACCEL_SIMULATE={name!r} is not a chip. Unset it, or use one of {', '.join(sorted(CHIPS))}.")
    return CHIPS[name.lower()]


def real_stack() -> str | None:
    """Describe the real vendor's package that is installed, if there is one."""
    from importlib.machinery import PathFinder

    elsewhere = [folder for folder in sys.path if not os.path.abspath(folder).startswith(VENDORS)]
    for package in PACKAGES.values():
        if found := PathFinder.find_spec(package.partition(".")[0], elsewhere):
            return f"the real {found.name} is installed ({found.origin or found.submodule_search_locations})"
    return None


def why_cannot_simulate(name: str) -> str | None:
    """Why this environment cannot simulate the chip called ``name``, if it cannot."""
    from importlib import metadata

    if name not in CHIPS:
        return None
    if stack := real_stack():
        return f"{stack}, so nothing can be simulated. --accel-hardware runs marked tests on the cards."
    version = metadata.version("torch")
    if not CHIPS[name].is_gaudi or tuple(map(int, version.split(".")[:2])) >= (2, 9):
        return None
    return f"simulating Gaudi needs torch 2.9 or later, since torch {version} keeps the name 'hpu' for the real device"


def cards() -> int:
    text = _variable("ACCEL_SIMULATE_DEVICES") or "8"
    if not (text.isascii() and text.isdigit()) or int(text) > _MAX_DEVICES:
        raise Refusal(f"ACCEL_SIMULATE_DEVICES={text!r} must be a number from 0 to {_MAX_DEVICES}.")
    return int(text)


def memory_bytes(chip: Chip) -> int:
    text = _variable("ACCEL_SIMULATE_MEMORY") or f"{chip.gibibytes}GiB"
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", text.upper())
    if not match or match[2] not in _UNITS:
        raise Refusal(f"ACCEL_SIMULATE_MEMORY={text!r} must be a size such as 512MiB, 2GB or a number of bytes.")
    return min(int(float(match[1]) * _UNITS[match[2]]), 2**62)


def is_strict() -> bool:
    return read_flag("ACCEL_SIMULATE_STRICT", Refusal)
