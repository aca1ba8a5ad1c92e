"""One rank's averages as a dict, and the checks that any saved averages must pass."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from accel.checkpoint.manifest import Format, reporting_damage
from accel.ema.schedule import Schedule
from accel.ema.tracking import Entry
from accel.errors import StateError, require_int
from accel.launch import ranks
from accel.sharding.parts import Place

_FORMAT = Format("accel.ema-state", 1)
_FABRIC_PREFIX = r"_(forward|original)_module\."
_FABRIC_DDP_PREFIX = r"_forward_module\.module\.|_original_module\."


class Naming(NamedTuple):
    """Where each of this rank's entries lies in saved state, and the names that the whole job expects there."""

    places: dict[str, Place]
    names: set[str]

    def saved_names(self, saved: Mapping[str, Any]) -> dict[str, str]:
        """Each saved name, by the name that the tensor has now. Version 1 may have a Fabric wrapper's prefixes."""
        found = {}
        for name in saved["shapes"]:
            candidates = [name, re.sub(_FABRIC_PREFIX, "", name), re.sub(_FABRIC_DDP_PREFIX, "", name)]
            found[next((each for each in candidates if each in self.names), name)] = name
        return found

    def mismatch(self, saved: Mapping[str, Any]) -> str | None:
        """How the saved model differs, if it does."""
        theirs = self.saved_names(saved)
        missing, extra = sorted(self.names - set(theirs)), sorted(set(theirs) - self.names)
        if missing or extra:
            return (
                f"The saved EMA does not match the model: it lacks {missing[:5]} and has {extra[:5]} besides. "
                "Build the model with the same trainable parameters, and the EMA with the same buffers=."
            )
        for name, shape, *_ in self.places.values():
            if list(shape) != (was := list(saved["shapes"][theirs[name]])):
                return f"{name} was saved with shape {was}, but has {list(shape)}. Build the model as it was."
        return None


def own_naming(entries: Mapping[str, Entry]) -> Naming:
    """With the names and shapes that the tensors have on this rank."""
    return Naming({name: Place(name, entry.handle.shape) for name, entry in entries.items()}, set(entries))


def check_contents(saved: Mapping[str, Any], naming: Naming, schedule: Schedule) -> int:
    """Raise unless the saved averages fit this model and schedule. Return their step count."""
    if saved["schedule"] != schedule.identity():
        raise StateError(f"The saved EMA is {saved['schedule']}, not {schedule.identity()}. Build it the same way.")
    if difference := naming.mismatch(saved):
        raise StateError(difference)
    return require_int("steps", saved["steps"])


def pack(entries: Mapping[str, Entry], schedule: Schedule, steps: int) -> dict[str, Any]:
    return {
        **_FORMAT.header(),
        "steps": steps,
        "schedule": schedule.identity(),
        "shapes": {name: list(entry.handle.shape) for name, entry in entries.items()},
        "rank": ranks.rank(),
        "world_size": ranks.world_size(),
        "starts": {name: entry.start for name, entry in entries.items()},
        "averages": {name: [each.to("cpu", copy=True) for each in entry.averages] for name, entry in entries.items()},
    }


def unpack(
    saved: Mapping[str, Any], entries: Mapping[str, Entry], schedule: Schedule
) -> tuple[dict[str, list[torch.Tensor]], int]:
    naming = own_naming(entries)
    with reporting_damage("The EMA state"):
        _FORMAT.check(saved)
        steps = check_contents(saved, naming, schedule)
        theirs = naming.saved_names(saved)
        if (saved["rank"], saved["world_size"]) != (ranks.rank(), ranks.world_size()):
            raise StateError(
                f"This state is from rank {saved['rank']} of {saved['world_size']}, not rank {ranks.rank()} of "
                f"{ranks.world_size()}. Every rank must save its own; or use save() and load(), which suit any job."
            )
        averages = {name: saved["averages"][theirs[name]] for name in entries}
        for name, entry in entries.items():
            found = [(saved["starts"][theirs[name]], each.shape, each.dtype) for each in averages[name]]
            if found != [(entry.start, each.shape, each.dtype) for each in entry.averages]:
                raise StateError(f"The state's {name} is not this rank's shard. Shard as before, or use save().")
        return averages, steps
