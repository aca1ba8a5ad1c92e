"""Writing every rank's shards to a checkpoint, without gathering them."""

import contextlib
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from accel.checkpoint.folder import Draft
from accel.checkpoint.manifest import Format, manifest_checksum
from accel.distributed.buffers import tensor_buffer
from accel.distributed.communicator import Communicator
from accel.errors import StateError
from accel.files import replacing


class Piece(NamedTuple):
    """This rank's part of a tensor."""

    shape: Sequence[int]  # Of the whole tensor.
    start: int  # In the flattened tensor.
    arrays: Sequence[torch.Tensor]  # Flat, contiguous, equally long, and on any device.
    may_differ: bool = False  # Whether replicas may hold other values, as of a buffer. The first rank's are kept.


def write(
    folder: Path, form: Format, fields: Mapping[str, Any], pieces: Mapping[str, Piece], comm: Communicator
) -> None:
    """Replace the folder's checkpoint atomically, or raise on all ranks. The first rank's ``fields`` join the manifest.

    The shards go to a new subfolder, and replacing the manifest then switches to them in one step.
    """
    with comm.raise_on_all_ranks():
        on_host = {name: [array.cpu() for array in piece.arrays] for name, piece in pieces.items()}
        offer = {name: _describe(piece, on_host[name]) for name, piece in pieces.items()}
    offers = comm.gather_json(offer)
    writers = _choose_writers(offers, form, comm)
    with contextlib.ExitStack() as stack:
        with comm.raise_on_all_ranks():
            draft = stack.enter_context(contextlib.closing(Draft(folder, form.name))) if comm.index == 0 else None
        generation = comm.broadcast_json(draft and draft.generation)
        files = [f"{generation}/rank-{index:05}.safetensors" for index in range(comm.size)]
        with comm.raise_on_all_ranks():
            mine = [name for name, indices in writers.items() if comm.index in indices]
            tensors = {f"{number}/{name}": array for name in mine for number, array in enumerate(on_host[name])}
            if tensors:
                with replacing(folder / files[comm.index], 0o600) as temporary:
                    save_file(tensors, temporary)
        with comm.raise_on_all_ranks(), stack:  # Closing the draft deletes old shards, so the others wait for that too.
            if draft:
                shapes = {name: piece["shape"] for offer in offers for name, piece in offer.items()}
                records = {
                    name: [{"file": files[index], **offers[index][name]["record"]} for index in indices]
                    for name, indices in writers.items()
                }
                manifest = {**form.header(), **fields, "shapes": shapes, "pieces": records}
                written = {files[index] for indices in writers.values() for index in indices}
                draft.commit({**manifest, "crc32": manifest_checksum(manifest)}, written)


def _describe(piece: Piece, arrays: list[torch.Tensor]) -> dict[str, Any]:
    checksums = [zlib.crc32(tensor_buffer(array)) for array in arrays]
    record = {"start": piece.start, "count": len(arrays[0]), "crc32": checksums}
    return {"shape": list(piece.shape), "may_differ": piece.may_differ, "record": record}


def _choose_writers(offers: list[dict[str, Any]], form: Format, comm: Communicator) -> dict[str, list[int]]:
    """The members that write each tensor. Of those that hold the same piece, the first writes it."""
    chosen: dict[str, dict[int, int]] = {}
    for index, offer in enumerate(offers):
        for name, piece in offer.items():
            record, by_start = piece["record"], chosen.setdefault(name, {})
            first = by_start.setdefault(record["start"], index) if record["count"] else index
            if offers[first][name]["record"] != record and not piece["may_differ"]:
                raise StateError(
                    f"Rank {comm.members[index]} and an earlier rank hold different {form.contents} of {name}, and "
                    "only one could be kept. Under tensor or pipeline parallelism, pass the data-parallel group= and a "
                    "folder for each. Otherwise the replicas began with different weights: make them equal first."
                )
    return {name: list(by_start.values()) for name, by_start in chosen.items()}
