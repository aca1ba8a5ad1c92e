"""One rank's averages as a dict, and the checks that any saved averages must pass."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from accel.ema.schedule import Schedule
from accel.ema.tracking import Entry
from accel.errors import StateError, require_int
from accel.launch import ranks

_FORMAT, _VERSION = "accel.ema-state", 1
_FABRIC_PREFIXES = (
    r"_(forward|original)_module\.",
    r"_forward_module\.module\.|_original_module\.",
)  # Alone; with DDP.
DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError)


def header(form: str, version: int, shapes: Mapping[str, Any], schedule: Schedule, steps: int) -> dict[str, Any]:
    return {"format": form, "version": version, "steps": steps, "schedule": schedule.identity(), "shapes": dict(shapes)}


def check_format(saved: Any, form: str, newest: int) -> None:
    if not isinstance(saved, Mapping) or saved.get("format") != form:
        raise StateError(f"This is not in the {form} format. Pass what the matching EMA method saved.")
    if saved["version"] not in range(1, newest + 1):
        raise StateError(f"The saved EMA has format version {saved['version']!r}, not {newest}. Upgrade accel.")


def saved_names(saved: Mapping[str, Any], names: Collection[str]) -> dict[str, str]:
    """Each saved name, by the name that the tensor has now. Version 1 may have a Fabric wrapper's prefixes."""
    found = {}
    for name in saved["shapes"]:
        candidates = [name, *(re.sub(prefix, "", name) for prefix in _FABRIC_PREFIXES)]
        found[next((each for each in candidates if each in names), name)] = name
    return found


def mismatch(saved: Mapping[str, Any], shapes: Mapping[str, list[int]], names: Collection[str]) -> str | None:
    """How the saved model differs. ``shapes`` are this rank's, and ``names`` those that the whole job averages."""
    theirs = saved_names(saved, names)
    missing, extra = sorted(set(names) - set(theirs)), sorted(set(theirs) - set(names))
    if missing or extra:
        return (
            f"The saved EMA does not match the model: it lacks {missing[:5]} and has {extra[:5]} besides. "
            "Build the model with the same trainable parameters, and the EMA with the same buffers=."
        )
    for name, shape in shapes.items():
        if shape != (was := list(saved["shapes"][theirs[name]])):
            return f"{name} was saved with shape {was}, but has {shape}. Build the model as it was."
    return None


def check_contents(
    saved: Mapping[str, Any], shapes: Mapping[str, list[int]], names: Collection[str], schedule: Schedule
) -> int:
    """Return the saved step count."""
    if saved["schedule"] != schedule.identity():
        raise StateError(
            f"The saved EMA is {saved['schedule']}, but this one is {schedule.identity()}. Build it the same way."
        )
    if difference := mismatch(saved, shapes, names):
        raise StateError(difference)
    return require_int("steps", saved["steps"])


def _shapes(entries: Mapping[str, Entry]) -> dict[str, list[int]]:
    return {name: list(entry.handle.shape) for name, entry in entries.items()}


def pack(entries: Mapping[str, Entry], schedule: Schedule, steps: int) -> dict[str, Any]:
    return {
        **header(_FORMAT, _VERSION, _shapes(entries), schedule, steps),
        "rank": ranks.rank(),
        "world_size": ranks.world_size(),
        "starts": {name: entry.start for name, entry in entries.items()},
        "averages": {name: [each.to("cpu", copy=True) for each in entry.averages] for name, entry in entries.items()},
    }


def unpack(
    saved: Mapping[str, Any], entries: Mapping[str, Entry], schedule: Schedule
) -> tuple[dict[str, list[torch.Tensor]], int]:
    try:
        check_format(saved, _FORMAT, _VERSION)
        steps, theirs = check_contents(saved, _shapes(entries), entries, schedule), saved_names(saved, entries)
        if (saved["rank"], saved["world_size"]) != (ranks.rank(), ranks.world_size()):
            raise StateError(
                f"This state is from rank {saved['rank']} of {saved['world_size']}, not rank {ranks.rank()} of "
                f"{ranks.world_size()}. Every rank must save its own; or use save() and load(), which suit any job."
            )
        averages = {name: saved["averages"][theirs[name]] for name in entries}
        for name, entry in entries.items():
            found = [(saved["starts"][theirs[name]], each.shape, each.dtype) for each in averages[name]]
            if found != [(entry.start, each.shape, each.dtype) for each in entry.averages]:
                raise StateError(
                    f"The state's {name} is not this rank's shard. Shard as before, or use save() and load()."
                )
        return averages, steps
    except StateError:
        raise
    except DAMAGE as error:
        raise StateError(f"The EMA state is damaged ({type(error).__name__}: {error}). Use another.") from error
