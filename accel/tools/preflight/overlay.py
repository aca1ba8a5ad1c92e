"""Keeping a rehearsal away from checkpoint files, whoever opens, moves or deletes them.

``open(path, "wb")`` empties a real checkpoint before any save is called, and a script deletes its old checkpoints
believing that it has written a new one. So such writes go to a scratch folder, where the script finds them again, and
checkpoints that were there before stay as they are.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import io
import itertools
import os
import pathlib
import re
import shutil
import stat
import time
from collections.abc import Callable
from typing import Any

from accel_sim.rehearsal import record, values

PLACEHOLDER = b"accel preflight did not write this checkpoint: "
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".bin", ".gguf", ".onnx", ".pt2", ".pth.tar")
_PERHAPS_WEIGHTS = (".pkl", ".pickle", ".npy", ".npz", ".h5", ".tar")  # Protected only if they exist.
_ZIP = b"PK\3\4"  # torch's files begin so, whatever their names.
_MOST_REFUSED_DELETIONS = 1000

_open, _stat, _remove = io.open, os.stat, os.remove
_began = time.time()
_numbers = itertools.count()
_scratch: str
_diverted: dict[str, str] = {}  # From the script's path to the scratch file.
_written: set[str] = set()  # Binary files that it wrote for real, which may have been given a placeholder.
_untouched: collections.Counter[str] = collections.Counter()  # Paths of skipped saves and deletions.
skipped: dict[tuple[record.Where, str], None] = {}


def absolute(path: Any) -> str:
    """Empty for what is not a path, such as a descriptor."""
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, (str, bytes, os.PathLike)) else ""


def note(what: str, path: str = "") -> None:
    skipped[record.here(), what] = None
    if path:
        _untouched[path] += 1


def is_scratch(path: str) -> bool:
    return path.startswith(_scratch)


def was_skipped(path: str) -> bool:
    return path in _untouched


def is_about_a_skipped_save(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, (OSError, ValueError)) or "Safetensor" in type(error).__name__:
            named = [absolute(word.rstrip(".")) for word in re.findall(r"[^\s'\"`,:()\[\]]+", str(error))]
            if any(name == path or name.startswith(path + os.sep) for name in named for path in _untouched):
                return True
        error = error.__cause__ or error.__context__
    return False


def _head(path: str, size: int) -> bytes:
    try:
        if stat.S_ISREG(_stat(path).st_mode):  # Opening a pipe would block.
            with _open(path, "rb") as file:
                return file.read(size)
    except (OSError, ValueError):
        pass
    return b""


def _is_real_checkpoint(path: str) -> bool:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return False
    is_new = _began <= status.st_mtime <= time.time() + 1
    if is_new or not stat.S_ISREG(status.st_mode):
        return False
    return path.endswith(_WEIGHTS + _PERHAPS_WEIGHTS) or _head(path, len(_ZIP)) == _ZIP


def holds_checkpoint(path: str) -> bool:
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return _is_real_checkpoint(path) or any(map(_is_real_checkpoint, files))


def divert(path: str) -> str:
    """The scratch file that stands for ``path`` from now on."""
    return _diverted.setdefault(path, os.path.join(_scratch, f"{next(_numbers)}-{os.path.basename(path)[-100:]}"))


def actual(path: Any) -> Any:
    """Where the script's ``path`` is to be read from."""
    return _diverted.get(absolute(path), path) if _diverted else path


def _opening(original: Callable[..., Any], file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    path = absolute(file)
    if path and "b" in mode and not set(mode).isdisjoint("wxa+") and not is_scratch(path):
        is_real = _is_real_checkpoint(path)
        is_checkpoint = is_real or path.endswith(_WEIGHTS) or values.has_exported_weights
        if is_checkpoint and path not in _diverted and os.path.isdir(os.path.dirname(path)):
            note(f"Writing {path}", path)
            divert(path)
            if is_real and "w" not in mode:
                shutil.copyfile(_open_name(path), _diverted[path])
        _written.add(path)
    return original(actual(file), mode, *arguments, **options)


def _open_name(path: str) -> str:
    """A name for the real file that is not diverted."""
    link = os.path.join(_scratch, f"{next(_numbers)}-link")
    os.symlink(path, link)
    return link


def _on_actual(original: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
    return original(path if options.get("dir_fd") else actual(path), *arguments, **options)


def _keep(path: str, action: str) -> None:
    note(f"{action} {path}", path)
    if _untouched[path] > _MOST_REFUSED_DELETIONS:
        record.on_refusal(f"It keeps trying to delete {path}, which a rehearsal never does. Give it another folder.")


def _removing(original: Callable[..., Any], file: Any, *arguments: Any, **options: Any) -> Any:
    path = "" if options.get("dir_fd") else absolute(file)  # rmtree has already looked through its folder.
    was_diverted = _diverted.pop(path, None)
    if path and holds_checkpoint(path):
        return _keep(path, "Deleting")
    if (was_diverted or was_skipped(path)) and not os.path.lexists(path):
        return None
    return original(file, *arguments, **options)


def _moving(original: Callable[..., Any], src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
    old, new = absolute(src), absolute(dst)
    if old not in _diverted and _head(old, len(PLACEHOLDER)) == PLACEHOLDER:
        shutil.copyfile(_open_name(old), divert(old))
        _remove(old)
    if old in _diverted:
        _diverted[new] = _diverted.pop(old)
        note(f"Writing {new}", new)
    elif holds_checkpoint(old) or holds_checkpoint(new) or (was_skipped(old) and not os.path.lexists(old)):
        _keep(new, f"Moving {old} to")
    else:
        original(src, dst, *arguments, **options)


def _making_folder(original: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> None:
    if not (was_skipped(absolute(path)) and os.path.isdir(path)):  # The script believes that it has deleted it.
        original(path, *arguments, **options)


def remove_placeholders() -> None:
    """A script that resumes from its newest file must not find one."""
    for path in _written - _diverted.keys():
        if PLACEHOLDER in _head(path, 2**20):
            with contextlib.suppress(OSError):
                _remove(path)


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    original = getattr(owner, name)
    # Unlike a function, and like the built-in that it replaces, a partial is not bound when a class keeps it.
    wrapper = functools.update_wrapper(functools.partial(replacement, original), original)
    setattr(owner, name, wrapper)
    if owner is not shutil and hasattr(accessor := getattr(pathlib, "_NormalAccessor", None), name):  # Python 3.10.
        setattr(accessor, name, wrapper)
    return wrapper


def install(scratch: str) -> None:
    global _scratch
    _scratch = scratch
    builtins.open = _replace(io, "open", _opening)
    for name in ("remove", "unlink"):
        _replace(os, name, _removing)
    for name in ("rename", "replace"):
        _replace(os, name, _moving)
    _replace(os, "mkdir", _making_folder)
    for name in ("stat", "chmod", "utime"):
        _replace(os, name, _on_actual)
    _replace(shutil, "rmtree", _removing)
