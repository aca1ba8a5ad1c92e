"""Reaching the private parts of torch and DeepSpeed, so that a change there is an error and never a silent skip."""

import gc
import sys
import weakref
from typing import Any

from accel.errors import ShardingError

_MISSING = object()


def private(owner: Any, name: str) -> Any:
    """An attribute that accel cannot do without."""
    value = getattr(owner, name, _MISSING)
    if value is _MISSING:
        raise unknown_version(f"{getattr(owner, '__name__', type(owner).__name__)}.{name} is missing")
    return value


def unknown_version(finding: str) -> ShardingError:
    versions = [f"{name} {sys.modules[name].__version__}" for name in ("torch", "deepspeed") if sys.modules.get(name)]
    return ShardingError(
        f"accel does not know how {' and '.join(versions)} store this parameter: {finding}. "
        "Upgrade accel, or go back to the versions in its installation guide."
    )


def deepspeed_module(name: str) -> Any:
    """A module that ``import deepspeed`` loads, or None if the program has not imported DeepSpeed."""
    if sys.modules.get("deepspeed") is None:
        return None
    if f"deepspeed.{name}" not in sys.modules:
        raise unknown_version(f"deepspeed.{name} is missing")
    return sys.modules[f"deepspeed.{name}"]


class LiveInstances:
    """The instances of one of DeepSpeed's classes, for when nothing leads from a parameter to them."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name
        self._references: list[weakref.ref[Any]] = []
        self._counts: list[int] = []
        self.scans = 0  # Changes whenever the instances may have.

    def find(self) -> list[Any]:
        module = deepspeed_module(self._module)
        if module is None:
            return []
        classes = [private(module, self._name)]
        for each in classes:
            classes += each.__subclasses__()
        # A scan of the heap takes tens of milliseconds. Each instance holds a reference to its class, so there is no
        # new one as long as those counts stay the same and no known one has died.
        counts = list(map(sys.getrefcount, classes))
        if counts != self._counts or any(reference() is None for reference in self._references):
            self._scan(classes)
            self._counts = list(map(sys.getrefcount, classes))
        return [instance for reference in self._references if (instance := reference()) is not None]

    def _scan(self, classes: list[type]) -> None:
        known = [reference for reference in self._references if reference() is not None]
        known_ids = {id(reference()) for reference in known}

        def new_instances(holders: list[Any]) -> list[Any]:
            return [each for each in holders if issubclass(type(each), classes[0]) and id(each) not in known_ids]

        holders = gc.get_referrers(*classes)
        # gc.freeze() hides objects from the scan. If it has hidden the class, it may have hidden instances too.
        if not any(each is classes[0].__mro__ for each in holders) and not (self.scans and new_instances(holders)):
            gc.unfreeze()
            holders = gc.get_referrers(*classes)
            gc.freeze()
        self._references = known + [weakref.ref(each) for each in new_instances(holders)]
        self.scans += 1
