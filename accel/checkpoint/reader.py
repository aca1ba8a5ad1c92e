"""Reading any range of a checkpoint's tensors, whichever ranks wrote it."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from accel.checkpoint.folder import SHARD_FILE
from accel.checkpoint.manifest import MANIFEST, Format, manifest_checksum, reporting_damage
from accel.distributed.buffers import tensor_buffer
from accel.distributed.communicator import Communicator
from accel.errors import StateError


class Reader:
    """An open checkpoint. It makes no collective call, and raises ``StateError`` for any damage."""

    def __init__(self, folder: Path, form: Format) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        if not (folder / MANIFEST).is_file():
            raise StateError(f"{folder} has no {MANIFEST}, so no save to it ever finished. Pass another folder.")
        with reporting_damage(f"The manifest in {folder}"):
            self.manifest = manifest = json.loads((folder / MANIFEST).read_bytes())
            form.check(manifest)
            self.checksum = manifest_checksum(manifest)
            has_checksum = "crc32" in manifest or manifest["version"] not in form.unchecked_versions
            if has_checksum and manifest["crc32"] != self.checksum:
                raise ValueError("its checksum is wrong")

    def read(self, name: str, start: int, count: int, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
        """A range of each of a tensor's arrays, as new CPU tensors. The arrays must have been saved in ``dtypes``."""
        arrays = [torch.empty(count, dtype=dtype, device="cpu") for dtype in dtypes]
        position, stop = start, start + count
        with reporting_damage(f"{name} in {self.folder}"):
            for piece in sorted(self.manifest["pieces"][name], key=lambda piece: piece["start"]):
                end = min(stop, piece["start"] + piece["count"])
                if piece["start"] <= position < end:
                    for number, array in enumerate(arrays):
                        saved = self._load(piece, name, number, array.dtype)
                        array[position - start : end - start] = saved[position - piece["start"] : end - piece["start"]]
                    position = end
            if position != stop:
                raise ValueError(f"no file holds element {position}")
        return arrays

    def _load(self, piece: dict[str, Any], name: str, number: int, dtype: torch.dtype) -> torch.Tensor:
        file = piece["file"]
        if file not in self._files:
            if not SHARD_FILE.fullmatch(file):
                raise ValueError(f"{file!r} is not a shard's name")
            with reporting_damage(str(self.folder / file)):
                self._files[file] = safe_open(self.folder / file, "pt")
        values = self._files[file].get_tensor(f"{number}/{name}")
        is_intact = zlib.crc32(tensor_buffer(values)) == piece["crc32"][number]
        if not is_intact or (values.dtype, values.shape) != (dtype, (piece["count"],)):
            raise ValueError(f"its checksum, dtype or size in {file} is wrong")
        return values


def require_same_everywhere(readers: Sequence[Reader], comm: Communicator) -> None:
    """Raise on all ranks if they found different checkpoints at one path. Call it before using what was read."""
    per_rank = comm.gather_json([(str(reader.folder), reader.checksum) for reader in readers])
    found = {(folder, checksum) for theirs in per_rank for folder, checksum in theirs}
    if len(found) > len({folder for folder, _ in found}):
        raise StateError(
            "The ranks found different checkpoints at one path, so another job was saving or the folder is not shared. "
            "Nothing was loaded. Load again; if ranks have folders of their own, pass each folder's group=."
        )
