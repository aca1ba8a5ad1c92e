"""Skipping every library's save, and with it the deletion of older checkpoints that it would do."""

from __future__ import annotations

import functools
import inspect
import multiprocessing.spawn
import operator
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel.checkpoint import series
from accel.files import user_path
from accel.tools.preflight.guard import overlay, placeholders
from accel.tools.run.importing import after_import
from accel.tools.run.patching import Function, replace
from accel_sim.rehearsal import native

_CLEAN_UP = ", and its clean-up of older checkpoints"
_Arguments = dict[str, Any]


def _finished(path: Any) -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _of_writer(given: _Arguments) -> Any:
    return given.get("checkpoint_id") or getattr(given.get("storage_writer"), "path", None)


def _of_trainer(given: _Arguments) -> Any:
    return given.get("output_dir") or given["self"].args.output_dir


def _of_trainers_step(given: _Arguments) -> Any:
    return os.path.join(_of_trainer(given), f"checkpoint-{given['self'].state.global_step}")


def _of_accelerator(given: _Arguments) -> Any:
    project = given["self"].project_configuration
    if not project.automatic_checkpoint_naming:
        return given.get("output_dir")
    project.iteration += 1
    return os.path.join(project.project_dir, "checkpoints", f"checkpoint_{project.iteration - 1}")


def _of_engine(given: _Arguments) -> Any:
    return os.path.join(given["save_dir"], str(given.get("tag") or f"global_step{given['self'].global_steps}"))


def _of_series(given: _Arguments) -> Any:
    return series.next_store(user_path(given["folder"]))


class _Save(NamedTuple):
    module: str
    name: str
    target: str | Callable[[_Arguments], Any]  # Where to, or the argument that says so.
    result: Callable[[Any], Any] = lambda path: None
    cleans_up: bool = False


_TO_FILES = (
    _Save("torch.jit", "save", "f"),
    _Save("torch.jit", "RecursiveScriptModule.save", "f"),
    _Save("torch.jit", "ScriptModule.save", "f"),
    _Save("torch.export", "save", "f"),
    _Save("torch.onnx", "export", "f"),
)
_TO_FOLDERS = (
    _Save("torch.distributed.checkpoint.state_dict_saver", "save", _of_writer),
    _Save("torch.distributed.checkpoint.state_dict_saver", "save_state_dict", _of_writer),
    _Save("torch.distributed.checkpoint.state_dict_saver", "async_save", _of_writer, _finished),
    _Save("transformers.modeling_utils", "PreTrainedModel.save_pretrained", "save_directory", cleans_up=True),
    _Save("transformers.utils.hub", "PushToHubMixin.push_to_hub", ""),
    _Save("transformers.trainer", "Trainer._save_checkpoint", _of_trainers_step, cleans_up=True),
    _Save("transformers.trainer", "Trainer.save_model", _of_trainer),
    _Save("transformers.trainer", "Trainer.save_state", _of_trainer),
    _Save("transformers.trainer", "Trainer.push_to_hub", ""),
    _Save("huggingface_hub.hub_mixin", "ModelHubMixin.push_to_hub", ""),
    _Save("peft.peft_model", "PeftModel.save_pretrained", "save_directory"),
    _Save("accelerate.accelerator", "Accelerator.save_state", _of_accelerator, lambda path: path, cleans_up=True),
    _Save("accelerate.accelerator", "Accelerator.save_model", "save_directory", cleans_up=True),
    _Save("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint", _of_engine, lambda path: True),
    _Save("deepspeed.runtime.engine", "DeepSpeedEngine.save_16bit_model", "save_dir", lambda path: True),
    _Save("accel.training.checkpoints.run", "save_checkpoint", _of_series, Path, cleans_up=True),
    _Save("accel.ema.average", "EMA.save", lambda given: user_path(given["folder"]), cleans_up=True),
)
# These hold no weights, and a script may need to read them back. They are skipped where they belong to a checkpoint.
_COMPANIONS = (
    _Save("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained", "save_directory"),
    _Save("transformers.processing_utils", "ProcessorMixin.save_pretrained", "save_directory"),
)


def _skip(save: _Save, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    target = save.target(given) if callable(save.target) else given.get(save.target)
    name = "" if "://" in str(target) else overlay.name_of(target)
    if save in _COMPANIONS and not _belongs_to_a_checkpoint(name):
        return _noting_new_files(name, functools.partial(original, *args, **kwargs))
    what = save.name if "." in save.name else f"{save.module.partition('.')[0]}'s {save.name}"
    if name and save in _TO_FILES:
        placeholders.write(name, what)
        return save.result(target)
    overlay.note(f"{what}{f' to {name}' if name else ''}{_CLEAN_UP if save.cleans_up else ''}")
    if name:
        with overlay.on_disk() as view:  # The script may put files of its own there, or rename it.
            view.journal.put("saves", name, True)
            view.pretend_folder(name)
    return save.result(target)


def _belongs_to_a_checkpoint(folder: str) -> bool:
    with overlay.on_disk() as view:
        saves = list(view.journal.saves)
        return folder in (*saves, *map(os.path.dirname, saves)) or view.has_checkpoint_in(folder)


def _noting_new_files(folder: str, write: Callable[[], Any]) -> Any:
    """A tokenizer is written by native code, which the overlay does not see."""
    before = set(Path(folder).glob("*"))
    result = write()
    for path in set(Path(folder).glob("*")) - before:
        if path.is_file():
            overlay.view.journal.put("made", str(path), "file")
    return result


def _patch(save: _Save, module: Any) -> None:
    holder, _, name = save.name.rpartition(".")
    if not holder or hasattr(module, holder):
        replace(operator.attrgetter(holder)(module) if holder else module, name, functools.partial(_skip, save))


def _accel_save(original: Function, /, obj: Any, path: Any, **options: Any) -> None:
    name = overlay.name_of(user_path(path))
    with overlay.on_disk() as view:
        view.pretend_folder(os.path.dirname(name))
    placeholders.write(name, "accel.save", placeholders.keep(obj))


def _safetensors_file(original: Function, /, *args: Any, **kwargs: Any) -> None:
    tensors, path, *others = inspect.signature(original).bind(*args, **kwargs).arguments.values()
    name = overlay.name_of(path)
    if placeholders.is_a_cache(name, any(map(placeholders.may_be_weights, tensors.values()))):
        original(tensors, overlay.for_writing(path, overlay.OVERWRITE, is_real=True), *others)
    else:
        placeholders.write(name, "safetensors's save_file")


def _safetensors_bytes(original: Function, /, tensors: dict[str, Tensor], *args: Any, **kwargs: Any) -> bytes:
    if not any(map(native.is_invented, tensors.values())):
        return bytes(original(tensors, *args, **kwargs))
    overlay.note("safetensors's save to bytes")
    with overlay.on_disk() as view:
        view.weights_leave_torch()
    return placeholders.PLACEHOLDER


def _exporting(original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A few losses are no weights."""
    if tensor.is_floating_point() and (tensor.dim() > 1 or native.is_large(tensor)) and native.is_invented(tensor):
        with overlay.on_disk() as view:
            view.weights_leave_torch()
    return original(tensor, *args, **kwargs)


def _after_step(*arguments: Any) -> None:
    with overlay.on_disk() as view:
        view.training_begins()


def _mapping(
    original: Function, kind: type, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *args: Any, **kwargs: Any
) -> Any:
    """NumPy maps for writing unless told otherwise, and the layer would take a copy of the whole corpus."""
    with overlay.on_disk() as view:
        name = overlay.name_of(filename)
        is_kept = mode == "r+" and name and name not in view.journal.places and view.is_protected(name)
        is_large = is_kept and os.path.getsize(name) > 2**28
    return original(kind, filename, dtype, "c" if is_large else mode, *args, **kwargs)


def _hdf5(original: Function, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    if overlay.is_path(name):
        flags = os.O_RDWR | {"r+": 0, "a": os.O_CREAT, "w": overlay.OVERWRITE}.get(mode, os.O_CREAT | os.O_EXCL)
        name = overlay.actual(name) if mode == "r" else overlay.for_writing(name, flags)
    original(file, name, mode, *args, **kwargs)


class _InChild:
    """Unpickling this guards a process that multiprocessing starts afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_child, (overlay.view.journal.scratch,)


def _install_in_child(scratch: str) -> None:
    install(scratch)
    placeholders.has_marks = False


def install(scratch: str) -> None:
    overlay.install(scratch)
    for module in (torch, torch.serialization):
        replace(module, "save", placeholders.save)
        replace(module, "load", placeholders.load)
    for name in ("numpy", "tolist"):
        replace(Tensor, name, _exporting)
    register_optimizer_step_post_hook(torch._dynamo.disable(_after_step))
    replace(np.memmap, "__new__", _mapping)
    replace(multiprocessing.spawn, "get_preparation_data", lambda get, name: {**get(name), "preflight": _InChild()})
    for save in (*_TO_FILES, *_TO_FOLDERS, *_COMPANIONS):
        after_import(save.module, functools.partial(_patch, save))
    for name in ("safetensors.torch", "safetensors.numpy"):
        after_import(name, lambda module: replace(module, "save_file", _safetensors_file))
    after_import("safetensors.torch", lambda module: replace(module, "save", _safetensors_bytes))
    after_import("accel.sharding.saving", lambda module: replace(module, "save", _accel_save))
    after_import("h5py._hl.files", lambda module: replace(module.File, "__init__", _hdf5))
