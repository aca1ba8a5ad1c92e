"""The errors and warnings that accel raises."""

import contextlib
import math
import numbers
import operator
from collections.abc import Iterator
from typing import Any

from accel_backends.base import AccelWarning as AccelWarning  # Backends warn too, and import nothing from here.


class AccelError(RuntimeError):
    """The base of every error that accel raises."""


class ArgumentError(AccelError, ValueError):
    """An argument or an environment variable has a value that cannot be used."""


class DeviceError(AccelError):
    """The device that was asked for, or that this process needs, cannot be used."""


class DistributedError(AccelError):
    """The processes of a job cannot find, or do not agree with, each other."""


class ShardingError(AccelError):
    """What was asked cannot be done with the way a parameter is sharded."""


class StateError(AccelError, ValueError):
    """Saved state is damaged or belongs elsewhere. Nothing was changed."""


class WriteError(AccelError, OSError):
    """A file could not be written for want of space."""


class MissingExtraError(AccelError, ModuleNotFoundError):
    """An optional dependency is not installed."""


def require_int(name: str, value: Any, minimum: int = 0) -> int:
    """Return ``value`` as an int, or raise ``ArgumentError``. NumPy's integers count, and bools do not."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return operator.index(value)
    except TypeError:
        pass
    raise ArgumentError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")


def require_number(name: str, value: Any, maximum: float = math.inf) -> float:
    """Return ``value`` as a finite float from 0 to ``maximum``, or raise ``ArgumentError``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= maximum:
        limits = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ArgumentError(f"{name} must be a number {limits}, but is {value!r}.")
    if math.isinf(value):
        raise ArgumentError(f"{name} must be finite, but is {value!r}.")
    return float(value)


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Put this around imports, so that a missing package names the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = MissingExtraError(f"This needs {error.name}. Install it, or accel's `{extra}` extra.")
        missing.name = error.name
        raise missing from error
