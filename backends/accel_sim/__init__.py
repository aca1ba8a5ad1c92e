"""Simulated accelerators, switched on by ACCEL_SIMULATE. core/vendor.py says how a package adds its own.

PYTEST_DONT_REWRITE: this may be imported before pytest starts, and pytest would warn about that.
"""

from accel_hooks.flags import is_off


def _autoload() -> None:
    """Every ``import torch`` calls this through the torch.backends entry point."""
    if not is_off("ACCEL_SIMULATE"):
        from accel_sim import startup

        startup.load_vendor()
