"""Making a simulated vendor's package importable, and importing it as torch would import the real one."""

from __future__ import annotations

import importlib
import os
import sys

from accel_sim import config


def expose_vendor() -> None:
    """Runs when Python starts (accel_sim.pth), since a script may import the vendor's package before torch."""
    chip = config.CHIPS.get(os.environ["ACCEL_SIMULATE"].strip().lower())
    if chip and (folder := os.path.join(config.VENDORS, chip.vendor)) not in sys.path:
        sys.path.insert(0, folder)


def load_vendor() -> None:
    chip = config.chosen_chip()
    expose_vendor()
    importlib.import_module(config.PACKAGES[chip.vendor])


def refuse_real_stacks() -> None:
    if stack := config.real_stack():
        raise config.Refusal(
            f"{stack}, and the two cannot share a process. "
            "Unset ACCEL_SIMULATE, or simulate in an environment without it."
        )
