"""EMA checkpoints: a manifest, and one safetensors file of shards per rank. docs/ema.md describes the format."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from accel.distributed.communicator import Communicator
from accel.ema import state
from accel.ema.folder import FORMAT, MANIFEST, SHARD_FILE, Draft
from accel.ema.schedule import Schedule
from accel.ema.tracking import Entry, Tracker
from accel.errors import StateError
from accel.files import replacing
from accel.sharding.parts import Place

_VERSION = 2


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.numpy().data)


def _manifest_checksum(manifest: Mapping[str, Any]) -> int:
    fields = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


class Naming(NamedTuple):
    """Where each of this rank's entries lies in a checkpoint, and the names that the whole job expects there."""

    places: dict[str, Place]
    names: set[str]

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {place.name: list(place.shape) for place in self.places.values()}


def namings(tracker: Tracker, comm: Communicator) -> tuple[Naming, Naming]:
    """As in the whole model, and as on each rank. They differ for experts, which version 1 knew nothing of."""
    with comm.raise_on_all_ranks():
        whole = tracker.places()
    own = {name: Place(name, entry.handle.shape) for name, entry in tracker.entries.items()}
    # Pipeline stages each average their own parameters.
    pairs = [pair for theirs in comm.gather_json([(whole[name].name, name) for name in own]) for pair in theirs]
    return Naming(whole, {pair[0] for pair in pairs}), Naming(own, {pair[1] for pair in pairs})


def write(folder: Path, tracker: Tracker, schedule: Schedule, steps: int, comm: Communicator) -> None:
    """The shards go to a new subfolder, and replacing the manifest then switches to them in one step."""
    with comm.raise_on_all_ranks():
        places, entries = tracker.places(), tracker.entries
        hosted = {places[name].name: [average.cpu() for average in entry.averages] for name, entry in entries.items()}
        offer = {
            place.name: {
                "shape": list(place.shape),
                "start": place.offset + entries[name].start,
                "count": len(entries[name].averages[0]),
                "crc32": [_checksum(average) for average in hosted[place.name]],
                "is_buffer": not isinstance(entries[name].handle.parameter, torch.nn.Parameter),
            }
            for name, place in places.items()
        }
    offers = comm.gather_json(offer)
    writers = _assign(offers, comm)
    with contextlib.ExitStack() as stack:
        with comm.raise_on_all_ranks():
            draft = stack.enter_context(contextlib.closing(Draft(folder))) if comm.index == 0 else None
        generation = comm.broadcast_json(draft and draft.generation, comm.members[0])
        files = [f"{generation}/rank-{index:05}.safetensors" for index in range(comm.size)]
        with comm.raise_on_all_ranks():
            if mine := [name for name, indices in writers.items() if comm.index in indices]:
                tensors = {f"{track}/{name}": each for name in mine for track, each in enumerate(hosted[name])}
                with replacing(folder / files[comm.index], 0o600) as temporary:
                    save_file(tensors, temporary)
        with comm.raise_on_all_ranks(), stack:
            if draft:
                shapes = {name: piece["shape"] for offer in offers for name, piece in offer.items()}
                manifest = state.header(FORMAT, _VERSION, shapes, schedule, steps)
                manifest["pieces"] = {
                    name: [_record(files[index], offers[index][name]) for index in indices]
                    for name, indices in writers.items()
                }
                _require_visible(folder, {files[index] for indices in writers.values() for index in indices})
                draft.commit({**manifest, "crc32": _manifest_checksum(manifest)})


def _record(file: str, piece: dict[str, Any]) -> dict[str, Any]:
    return {"file": file, **{field: piece[field] for field in ("start", "count", "crc32")}}


def _assign(offers: list[dict[str, Any]], comm: Communicator) -> dict[str, list[int]]:
    """The members that write each tensor. Of those that hold the same piece, the first writes it."""
    chosen: dict[str, dict[int, int]] = {}
    for index, offer in enumerate(offers):
        for name, piece in offer.items():
            writers = chosen.setdefault(name, {})
            first = writers.setdefault(piece["start"], index) if piece["count"] else index
            if offers[first][name]["crc32"] != piece["crc32"] and not piece["is_buffer"]:
                raise StateError(
                    f"Rank {comm.members[index]} and an earlier rank hold different averages of {name}, and only one "
                    "could be kept. Under tensor or pipeline parallelism, pass the data-parallel group= and a folder "
                    "for each. Otherwise the replicas began with different weights: build the EMA after wrapping the "
                    "model."
                )
    return {name: list(writers.values()) for name, writers in chosen.items()}


def _require_visible(folder: Path, files: set[str]) -> None:
    for file in files:
        if not (folder / file).is_file():
            raise StateError(f"Rank 0 cannot see {folder / file}. Save to one folder, on storage that all ranks share.")


def require_same_everywhere(checkpoints: list[Checkpoint], comm: Communicator) -> None:
    per_rank = comm.gather_json([(str(each.folder), each.checksum) for each in checkpoints])
    found = {(folder, checksum) for theirs in per_rank for folder, checksum in theirs}
    if len(found) > len(dict(found)):
        raise StateError(
            "The ranks found different checkpoints at one path, so another job was saving or the folder is not shared. "
            "Nothing was loaded. Load again; if ranks have folders of their own, pass each folder's group=."
        )


class Checkpoint:
    """A checkpoint that has been found to match the entries."""

    def __init__(self, folder: Path, namings: tuple[Naming, Naming], schedule: Schedule) -> None:
        self.folder, self._tracks = folder, schedule.tracks
        self._files: dict[str, Any] = {}
        if not (folder / MANIFEST).is_file():
            raise StateError(f"{folder} has no {MANIFEST}, so no save to it ever finished. Pass another folder.")
        with self._reporting_damage(MANIFEST):
            manifest = json.loads((folder / MANIFEST).read_bytes())
            state.check_format(manifest, FORMAT, _VERSION)
            self.checksum = _manifest_checksum(manifest)
            if (manifest["version"] > 1 or "crc32" in manifest) and manifest["crc32"] != self.checksum:
                raise ValueError("its checksum is wrong")
            naming, own = namings
            if manifest["version"] == 1 and not state.mismatch(manifest, own.shapes, own.names):
                naming = own
            self.steps = state.check_contents(manifest, naming.shapes, naming.names, schedule)
            self._places, self._pieces = naming.places, manifest["pieces"]
            self._saved_names = state.saved_names(manifest, naming.names)

    @contextlib.contextmanager
    def _reporting_damage(self, part: str) -> Iterator[None]:
        try:
            yield
        except StateError:
            raise
        except (OSError, SafetensorError, *state.DAMAGE) as error:
            raise StateError(
                f"The checkpoint in {self.folder} is damaged or incomplete ({part}: {error}). Nothing was loaded. "
                "Copy the whole folder again, or use an earlier checkpoint."
            ) from error

    def read(self, name: str, entry: Entry) -> list[torch.Tensor]:
        """The entry's run of each track, from whichever pieces overlap it."""
        place = self._places[name]
        name, first = self._saved_names[place.name], place.offset + entry.start
        position, stop = first, first + len(entry.averages[0])
        runs = [torch.empty(stop - first, dtype=torch.float32, device="cpu") for _ in range(self._tracks)]
        with self._reporting_damage(name):
            for piece in sorted(self._pieces[name], key=lambda piece: piece["start"]):
                end = min(stop, piece["start"] + piece["count"])
                if piece["start"] <= position < end:
                    for track, run in enumerate(runs):
                        values = self._piece(piece, name, track)[position - piece["start"] : end - piece["start"]]
                        run[position - first : end - first] = values
                    position = end
            if position != stop:
                raise ValueError(f"no file holds element {position}")
        return runs

    def _piece(self, piece: dict[str, Any], name: str, track: int) -> torch.Tensor:
        file = piece["file"]
        if file not in self._files:
            if not SHARD_FILE.fullmatch(file):
                raise ValueError(f"{file!r} is not a shard's name")
            with self._reporting_damage(file):
                self._files[file] = safe_open(self.folder / file, "pt")
        values = self._files[file].get_tensor(f"{track}/{name}")
        whole = values.dtype is torch.float32 and values.shape == (piece["count"],)
        if not whole or _checksum(values) != piece["crc32"][track]:
            raise ValueError(f"its checksum in {file} is wrong")
        return values
