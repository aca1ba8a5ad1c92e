"""Skipping every library's save, and with it the deletion of older checkpoints that it would do."""

from __future__ import annotations

import functools
import inspect
import io
import operator
import os
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.tools.preflight import overlay
from accel.tools.run.importing import after_import
from accel.tools.run.patching import Function, replace
from accel_sim.rehearsal import native

_CLEAN_UP = ", and its clean-up of older checkpoints"


def _finished(path: Any) -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


class _Save(NamedTuple):
    module: str
    name: str
    target: str  # The argument that says where to.
    result: Callable[[Any], Any] = lambda path: None
    cleans_up: bool = False


_SAVES = (
    _Save("torch.jit", "save", "f"),
    _Save("torch.jit", "RecursiveScriptModule.save", "f"),
    _Save("torch.jit", "ScriptModule.save", "f"),
    _Save("torch.export", "save", "f"),
    _Save("torch.onnx", "export", "f"),
    _Save("torch.distributed.checkpoint.state_dict_saver", "save", "checkpoint_id"),
    _Save("torch.distributed.checkpoint.state_dict_saver", "save_state_dict", "checkpoint_id"),
    _Save("torch.distributed.checkpoint.state_dict_saver", "async_save", "checkpoint_id", _finished),
    _Save("safetensors.torch", "save_file", "filename"),
    _Save("safetensors.numpy", "save_file", "filename"),
    _Save("transformers.modeling_utils", "PreTrainedModel.save_pretrained", "save_directory", cleans_up=True),
    _Save("transformers.utils.hub", "PushToHubMixin.push_to_hub", ""),
    _Save("transformers.trainer", "Trainer._save_checkpoint", "", cleans_up=True),
    _Save("transformers.trainer", "Trainer.save_model", "output_dir"),
    _Save("transformers.trainer", "Trainer.save_state", ""),
    _Save("transformers.trainer", "Trainer.push_to_hub", ""),
    _Save("peft.peft_model", "PeftModel.save_pretrained", "save_directory"),
    _Save("accelerate.accelerator", "Accelerator.save_state", "output_dir", lambda path: path, cleans_up=True),
    _Save("accelerate.accelerator", "Accelerator.save_model", "save_directory", cleans_up=True),
    _Save("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint", "save_dir", lambda path: True),
    _Save("deepspeed.runtime.engine", "DeepSpeedEngine.save_16bit_model", "save_dir", lambda path: True),
    _Save("accel.training.checkpoints.run", "save_checkpoint", "folder", Path, cleans_up=True),
    _Save("accel.ema.average", "EMA.save", "folder", cleans_up=True),
)
# These hold no weights, and a script may need to read them back. They are skipped where they belong to a checkpoint.
_COMPANIONS = (
    _Save("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained", "save_directory"),
    _Save("transformers.configuration_utils", "PretrainedConfig.save_pretrained", "save_directory"),
    _Save("transformers.processing_utils", "ProcessorMixin.save_pretrained", "save_directory"),
)


def _skip(save: _Save, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    target = given.get(save.target) or getattr(getattr(given.get("self"), "args", None), "output_dir", None)
    path = overlay.absolute(target)
    if save in _COMPANIONS and not (overlay.was_skipped(path) or overlay.holds_checkpoint(path)):
        return original(*args, **kwargs)
    name = save.name if "." in save.name else f"{save.module.partition('.')[0]}'s {save.name}"
    overlay.note(f"{name}{f' to {path}' if path else ''}{_CLEAN_UP if save.cleans_up else ''}", path)
    return save.result(target)


def _patch(save: _Save, module: Any) -> None:
    holder, _, name = save.name.rpartition(".")
    if not holder or hasattr(module, holder):
        replace(operator.attrgetter(holder)(module) if holder else module, name, functools.partial(_skip, save))


# torch.save keeps the object in memory and writes a placeholder, so that the script can load it again.

_kept: list[tuple[bytes, list[tuple[Any, torch.device]]]] = []


class _Keeper(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.parts: list[tuple[Any, torch.device]] = []
        self.has_invented = False

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
            self.has_invented |= native.is_invented(value)
            self.parts.append((value.detach().to("cpu", copy=True), value.device))
        elif isinstance(value, (torch.UntypedStorage, torch.storage.TypedStorage)):
            storage = getattr(value, "_untyped_storage", value)
            self.has_invented |= native.is_invented(
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            )
            self.parts.append((value, storage.device))
        else:
            return None
        return len(self.parts) - 1


def _torch_save(name: str, original: Function, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    buffer = io.BytesIO()
    keeper = _Keeper(buffer)
    keeper.dump(obj)
    path = overlay.absolute(f) or overlay.absolute(getattr(f, "name", None))
    if not (path or keeper.has_invented):  # Real values on their way into a buffer.
        return original(obj, f, *args, **kwargs)
    _kept.append((buffer.getvalue(), keeper.parts))
    placeholder = overlay.PLACEHOLDER + b"%020d" % (len(_kept) - 1)
    if not overlay.absolute(f):
        if not overlay.is_scratch(path):
            overlay.note(f"{name} to {path or 'a buffer'}", path)
        f.write(placeholder)
    elif os.path.isdir(os.path.dirname(path)) or name != "torch.save" or overlay.was_skipped(os.path.dirname(path)):
        overlay.note(f"{name} to {path}", path)
        Path(overlay.divert(path)).write_bytes(placeholder)
    else:
        raise RuntimeError(f"Parent directory {os.path.dirname(os.fsdecode(f))} does not exist.")


def _read_placeholder(file: Any) -> int | None:
    start, head = file.tell(), file.read(len(overlay.PLACEHOLDER))
    if head == overlay.PLACEHOLDER:
        return int(file.read(20))
    file.seek(start)
    return None


def _torch_load(original: Function, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    source = overlay.actual(f)
    if overlay.absolute(source):
        with open(source, "rb") as file:
            number = _read_placeholder(file)
    else:
        number = _read_placeholder(f) if getattr(f, "seekable", bool)() else None
    if number is None:
        return original(source, map_location, *args, **kwargs)
    data, parts = _kept[number]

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


def _accel_save(original: Function, /, obj: Any, path: Any, **options: Any) -> None:
    _torch_save("accel.save", original, obj, path)


def _safetensors_bytes(original: Function, /, tensors: dict[str, Tensor], *args: Any, **kwargs: Any) -> bytes:
    if not any(map(native.is_invented, tensors.values())):
        return bytes(original(tensors, *args, **kwargs))
    overlay.note("safetensors's save to bytes")
    return overlay.PLACEHOLDER


def install(scratch: str) -> None:
    overlay.install(scratch)
    for module in (torch, torch.serialization):
        replace(module, "save", functools.partial(_torch_save, "torch.save"))
        replace(module, "load", _torch_load)
    for save in (*_SAVES, *_COMPANIONS):
        after_import(save.module, functools.partial(_patch, save))
    after_import("accel.sharding.saving", lambda module: replace(module, "save", _accel_save))
    after_import("safetensors.torch", lambda module: replace(module, "save", _safetensors_bytes))
