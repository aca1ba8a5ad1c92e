"""``torch.save`` keeps invented tensors in memory and writes a placeholder, so that the script can load them again."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.tools.preflight.guard import overlay, recognising
from accel.tools.run.patching import Function
from accel_sim.rehearsal import native

PLACEHOLDER = b"accel preflight did not write this checkpoint: "
_KEY_LENGTH = 32

_kept: dict[bytes, tuple[bytes, list[tuple[Any, torch.device]]]] = {}
has_marks = True  # Whether invented tensors are marked as such. A spawned process gets its tensors unmarked.


def may_be_weights(value: Any) -> bool:
    """Values that have been through NumPy have lost their mark."""
    if isinstance(value, (torch.UntypedStorage, torch.storage.TypedStorage)):
        storage = getattr(value, "_untyped_storage", value)
        value = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    if isinstance(value, Tensor) and native.is_invented(value):
        return True
    is_float = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
    return is_float and (bool(overlay.view.journal.before_export) or not has_marks)


def is_a_cache(name: str, has_weights: bool) -> bool:
    """Whether a save is of the script's data, and so should happen."""
    with overlay.on_disk() as view:
        is_apart = not recognising.is_named_like_a_checkpoint(name) and not view.is_layered(name)
        return is_apart and not has_weights and view.is_folder(os.path.dirname(name))


def write(name: str, what: str, key: bytes = b"") -> None:
    overlay.note(f"{what} to {name}")
    with overlay.on_disk() as view:
        Path(view.for_save(name)).write_bytes(PLACEHOLDER + key)


def _take_apart(obj: Any, pickle_module: Any) -> tuple[bytes, list[Any], bool]:
    """The pickle, its tensors and storages, and whether any may be weights."""
    parts: list[Any] = []
    has_weights = False

    def persistent_id(self: Any, value: Any) -> int | None:
        nonlocal has_weights
        is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
        is_part = is_plain or isinstance(value, (torch.UntypedStorage, torch.storage.TypedStorage))
        if is_part or isinstance(value, np.ndarray):
            has_weights = has_weights or may_be_weights(value)
        if not is_part:
            return None
        parts.append(value)
        return len(parts) - 1

    buffer = io.BytesIO()
    type("Keeper", (pickle_module.Pickler,), {"persistent_id": persistent_id})(buffer).dump(obj)
    return buffer.getvalue(), parts, has_weights


def keep(obj: Any) -> bytes:
    """Returns the key under which ``load`` finds it."""
    data, parts, _ = _take_apart(obj, pickle)
    return _keep_parts(data, parts)


def _keep_parts(data: bytes, parts: list[Any]) -> bytes:
    copies = [part.detach().to("cpu", copy=True) if isinstance(part, Tensor) else part for part in parts]
    key = uuid.uuid4().hex.encode()
    _kept[key] = data, [(copy, part.device) for copy, part in zip(copies, parts, strict=True)]
    return key


def save(original: Function, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    pickle_module = args[0] if args else kwargs.get("pickle_module", pickle)
    data, parts, has_weights = _take_apart(obj, pickle_module)
    is_named = overlay.is_path(f)
    name = overlay.name_of(f if is_named else getattr(f, "name", None))
    if not has_weights and not is_named:  # Opening the file has decided where it goes.
        return original(obj, f, *args, **kwargs)
    if is_named and not os.path.isdir(os.path.dirname(name)):
        raise RuntimeError(f"Parent directory {os.path.dirname(os.fsdecode(f))} does not exist.")
    if is_named and is_a_cache(name, has_weights):
        place = overlay.for_writing(f, overlay.OVERWRITE, is_real=True)
        with overlay.on_disk():
            return original(obj, place, *args, **kwargs)
    key = _keep_parts(data, parts)
    if is_named:
        return write(name, "torch.save", key)
    overlay.note(f"torch.save to {name or 'a buffer'}")
    with overlay.on_disk() as view:
        if name in view.journal.made or name in view.journal.places:
            view.journal.put("saves", name, True)
        else:
            view.weights_leave_torch()
    f.write(PLACEHOLDER + key)
    return None


def _read_key(file: Any) -> bytes | None:
    start, head = file.tell(), file.read(len(PLACEHOLDER))
    if head == PLACEHOLDER:
        return bytes(file.read(_KEY_LENGTH))
    file.seek(start)
    return None


def load(original: Function, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if overlay.is_path(f):
        with open(f, "rb") as file:
            key = _read_key(file)
    else:
        key = _read_key(f) if getattr(f, "seekable", bool)() else None
    if key is None:
        source = overlay.actual(f)  # With mmap=True, native code opens it.
        with contextlib.nullcontext() if source is f else overlay.on_disk():
            return original(source, map_location, *args, **kwargs)
    if key not in _kept:  # Another process saved it.
        raise FileNotFoundError(f"{getattr(f, 'name', f) if hasattr(f, 'read') else f} is only a placeholder.")
    data, parts = _kept[key]

    class Loader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            value, device = parts[index]
            place = map_location.get(str(device)) if isinstance(map_location, dict) else map_location
            return (
                value.to("cpu" if callable(place) else place or device, copy=True)
                if isinstance(value, Tensor)
                else value
            )

    return Loader(io.BytesIO(data)).load()
