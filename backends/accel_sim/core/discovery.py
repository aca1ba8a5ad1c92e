"""Finding the vendors: the packages in ``accel_sim.vendors``, then those that entry points name. Needs no torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator

from accel_sim.core.vendor import Vendor

ENTRY_POINT_GROUP = "accel.simulators"
_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "vendors")

broken_plugins: dict[str, str] = {}  # Why each failed to load. One of them must not stop the other vendors.


def vendors() -> Iterator[Vendor]:
    """Reading entry points is slow, so it happens only if the caller goes on past the built-in vendors."""
    for name in sorted(os.listdir(_FOLDER)):
        if os.path.isfile(os.path.join(_FOLDER, name, "__init__.py")):
            yield importlib.import_module(f"accel_sim.vendors.{name}").VENDOR

    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            vendor = entry.load()
            if not isinstance(vendor, Vendor) or not vendor.chips:
                raise TypeError(f"{entry.value} must be an accel_sim.core.vendor.Vendor with at least one chip")
        except Exception as error:
            broken_plugins[entry.name] = f"{type(error).__name__}: {error}"
        else:
            yield vendor


def find_chip(name: str) -> tuple[Vendor, str] | None:
    """The vendor and the key of its ``chips`` that ``name`` stands for."""
    for vendor in vendors():
        if name in vendor.chips:
            return vendor, name
        if name == vendor.device_type:
            return vendor, next(iter(vendor.chips))
    return None


def chip_names() -> list[str]:
    """Every value that ACCEL_SIMULATE takes."""
    return sorted({name for vendor in vendors() for name in (vendor.device_type, *vendor.chips)})
