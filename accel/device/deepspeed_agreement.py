"""Keeping DeepSpeed, which chooses its own accelerator when imported, on accel's device."""

import importlib.util
import os
import sys
from typing import Any

from accel.device.detection import Detection
from accel.errors import DeviceError


def is_imported() -> bool:
    return sys.modules.get("deepspeed") is not None


def is_installed() -> bool:
    return is_imported() or importlib.util.find_spec("deepspeed") is not None


def set_ds_accelerator(detection: Detection) -> None:
    """Tell a DeepSpeed that is yet to be imported what accel chose, where it might choose otherwise.

    It knows nothing of ACCEL_BACKEND, and takes any vendor package that imports, card or no card.
    """
    if (detection.requested or detection.problems()) and is_installed() and not is_imported():
        os.environ.setdefault("DS_ACCELERATOR", detection.backend.name)


def check(name: str) -> None:
    deepspeed: Any = sys.modules.get("deepspeed")
    # Under `accel run` this can be reached from inside `import deepspeed`, which defines `initialize` late.
    chosen = deepspeed.get_accelerator() if hasattr(deepspeed, "initialize") else None
    other = chosen.device_name() if chosen is not None else os.environ.get("DS_ACCELERATOR", name)
    if other != name and is_installed():
        how = "has chosen" if chosen is not None else "is told by DS_ACCELERATOR to use"
        raise DeviceError(
            f"accel runs on {name}, but DeepSpeed {how} {other}. Start Python with DS_ACCELERATOR={name}, "
            f"or with ACCEL_BACKEND={other} to move accel instead."
        )
