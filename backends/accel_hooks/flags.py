"""The one reader of accel's on/off environment variables, for accel and the simulator alike."""

from __future__ import annotations

import os

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def is_off(name: str) -> bool:
    """Whether the variable is unset, empty or switched off. It never raises, so it is safe while Python starts."""
    return _value(name) in ("", *_OFF)


def read_flag(name: str, error: type[BaseException]) -> bool:
    """Whether the variable is switched on. Raises ``error`` if it is neither on nor off."""
    if is_off(name):
        return False
    if _value(name) in _ON:
        return True
    raise error(f"{name}={os.environ[name]!r} is neither on ({', '.join(_ON)}) nor off ({', '.join(_OFF)}).")
