"""Switching on ``accel run`` and the simulator in a process whose environment asks for them."""

from __future__ import annotations

import sys

from accel_hooks.flags import is_off


def start_redirection() -> None:
    """Runs when Python starts (accel_run.pth)."""
    if not is_off("ACCEL_RUN"):
        from accel.tools.run.startup import watch_imports

        watch_imports()


def start_simulator() -> None:
    """Runs when Python starts (accel_sim.pth)."""
    if not is_off("ACCEL_SIMULATE"):
        from accel_sim.startup import expose_vendor

        expose_vendor()


def warn_if_not_redirected() -> None:
    """Every ``import torch`` calls this through the torch.backends entry point, which needs no .pth file."""
    if is_off("ACCEL_RUN") or is_watching():
        return
    print(
        "accel: ACCEL_RUN is set, but this process is not redirected. Either it was set after Python started, or "
        "Python did not read accel_run.pth, as after `pip install --target`. Start the script with `accel run`.",
        file=sys.stderr,
    )


def is_watching() -> bool:
    """Whether ``import torch`` will be followed by the redirection."""
    return any(type(finder).__module__ == "accel.tools.run.startup" for finder in sys.meta_path)
