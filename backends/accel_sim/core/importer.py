"""Making a simulated vendor's package and its metadata look installed. Needs no torch."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from accel_sim.core import config
from accel_sim.core.vendor import Vendor


class StandInFinder:
    """An entry of ``sys.meta_path``. It is also the loader of the empty package of a vendor that has no stand-in."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    def install(self) -> None:
        finders = [finder for finder in sys.meta_path if not isinstance(finder, StandInFinder)]
        # Where an installed package would be found. Import hooks, such as that of `accel run`, must come first.
        finders.insert(finders.index(PathFinder), self)
        sys.meta_path[:] = finders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not f"{self.vendor.package}.".startswith(f"{name}."):
            return None
        if self.vendor.stand_in:
            return PathFinder.find_spec(name, path or [self.vendor.stand_in])
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == self.vendor.package:
            from accel_sim.core.machine import Machine

            machine = Machine(module.__name__)
            from accel_sim.core import device  # It needs the machine.

            machine.install(device)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Called by importlib.metadata, which is how a program learns the release on a card too."""
        from importlib.metadata import Distribution

        name, wanted = self.vendor.distribution, getattr(context, "name", None)
        if not name or (wanted and _normalised(wanted) != _normalised(name)):
            return
        if getattr(context, "path", sys.path) != sys.path:
            return  # A search of one folder, as pip makes.
        try:
            version = config.release_text(config.chosen_release(self.vendor))
        except config.Refusal:
            return  # Importing the package says why.
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": self.vendor.package.partition(".")[0],
        }
        folder = self.vendor.stand_in or ""

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return files.get(filename)

            def locate_file(self, path: Any) -> Any:
                from pathlib import Path

                return Path(folder, path)

        yield StandIn()


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
