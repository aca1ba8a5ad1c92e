"""Simulated Gaudi and Ascend stacks, switched on by ACCEL_SIMULATE. This package has no public names.

PYTEST_DONT_REWRITE: this may be imported before pytest starts, and pytest would warn about that.
"""

from accel_hooks.flags import is_off


def _autoload() -> None:
    """Every ``import torch`` calls this through the torch.backends entry point."""
    if not is_off("ACCEL_SIMULATE"):
        from accel_sim import startup

        startup.load_vendor()
