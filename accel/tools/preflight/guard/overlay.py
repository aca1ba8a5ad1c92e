"""Sending Python's file functions through a ``View``, whoever calls them.

``open(path, "wb")`` empties a real checkpoint before any save is called, and a script deletes its old checkpoints
believing that it has written a new one. So skipping the saves is not enough.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import itertools
import os
import pathlib
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from accel.errors import StateError
from accel.tools.preflight.guard import leftovers, listing
from accel.tools.preflight.guard.journal import Journal
from accel.tools.preflight.guard.view import View
from accel.tools.run.callers import is_user_frame
from accel.tools.run.patching import Function
from accel_sim.rehearsal import record

# These download, or keep caches that native code reads back. They never see weights, so they get the disk itself.
_KEEPING_CACHES = (
    *("datasets.", "huggingface_hub.file_download", "huggingface_hub._local_folder", "huggingface_hub._snapshot"),
    *("torch.hub", "torch._inductor.", "torch.utils.cpp_extension", "torchvision.datasets.", "triton.", "filelock."),
    *("accel.hf.json_dataset", "transformers.dynamic_module_utils"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

view: View
_thread = threading.local()


@contextlib.contextmanager
def on_disk() -> Iterator[View]:
    """Inside, this thread's file functions are Python's own."""
    before, _thread.is_on_disk = getattr(_thread, "is_on_disk", False), True
    try:
        view.journal.refresh()
        yield view
    finally:
        _thread.is_on_disk = before


def is_path(path: Any) -> bool:
    return isinstance(path, (str, bytes, os.PathLike)) and bool(os.fspath(path))


def name_of(path: Any, follow: bool = True) -> str:
    """Empty for what is not a path, such as a descriptor."""
    with on_disk():
        return view.name_of(os.fsdecode(path), follow) if is_path(path) else ""


def actual(path: Any, follow: bool = True) -> Any:
    """Where the script's ``path`` is to be read from."""
    with on_disk():
        if not view.journal.places or not is_path(path):
            return path
        name = name_of(path, follow)
        if view.place(name) != name:
            return view.place(name)
        if os.fsdecode(path).startswith(("/dev/", "/proc/")):  # Their links lead to no path.
            return path
        whole = os.path.join(os.getcwd(), os.fsdecode(path)).rstrip(os.sep)
        is_as_written = name == os.path.normpath(whole) and os.path.lexists(path) == os.path.lexists(name)
        return path if is_as_written else os.fsencode(name) if isinstance(path, bytes) else name


def note(what: str) -> None:
    with on_disk():
        where = record.here()
        view.journal.put("notes", f"{where} {what}", [*where, what])


def skipped() -> list[tuple[record.Where, str]]:
    with on_disk():  # The script's other processes add to the journal.
        notes = list(view.journal.notes.values())
        notes += [["", "", f"Writing {name}, undone at the end"] for name in leftovers.files(view.journal)]
    return [(record.Where(place, inside), what) for place, inside, what in notes]


def is_about_a_skipped_save(error: BaseException | None) -> bool:
    kinds = (OSError, ValueError, StateError, subprocess.SubprocessError)
    while error is not None:
        if isinstance(error, kinds) or "Safetensor" in type(error).__name__:
            words = re.findall(r"[^\s'\"`,:()\[\]\0]+", str(error))
            if any(_differs_in_a_real_run(word.rstrip("."), error) for word in words):
                return True
        error = error.__cause__ or error.__context__
    return False


def _differs_in_a_real_run(word: str, error: BaseException) -> bool:
    name, journal = name_of(word), view.journal
    paths = [journal.scratch, *journal.saves]
    if isinstance(error, StateError):  # accel names the folder of the whole series.
        paths += map(os.path.dirname, list(journal.saves))
    if os.sep in word or isinstance(error, OSError):  # Otherwise it may be plain English.
        paths += journal.places
    if any((name + os.sep).startswith(path + os.sep) and not leftovers.is_shared(path) for path in paths):
        return True
    return os.sep in word and leftovers.goes_with_a_save(journal, name)  # Such as the "latest" that DeepSpeed writes.


def remove_placeholders() -> None:
    with on_disk():
        leftovers.remove(view.journal.scratch)


def _is_for_a_cache(*paths: Any) -> bool:
    """Whether a library that keeps a cache made this call. If so, the layer no longer hides these paths."""
    libraries = itertools.takewhile(lambda frame: not is_user_frame(frame), record.frames())
    if not any(record.module_of(frame).startswith(_KEEPING_CACHES) for frame in libraries):
        return False
    for path in paths:
        name = name_of(path, follow=False)
        view.put_on_disk(os.path.dirname(name))
        view.journal.put("places", name, None)
    return True


def for_writing(path: Any, flags: int, is_binary: bool = True, is_real: bool = False) -> Any:
    with on_disk():
        if _is_for_a_cache(path):
            return path
        name = name_of(path)
        place = view.for_writing(name, flags, is_binary, is_real)
        return actual(path) if place == name else place


def _open(original: Function, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    def opener(path: Any, flags: int) -> int:  # With this, the file object keeps the script's name for it.
        place = for_writing(path, flags, "b" in mode) if flags & _WRITING else actual(path)
        return int(_at(place, path, os.open, flags, 0o666))

    if len(arguments) < 6 and not options.get("opener"):
        options["opener"] = opener
    return original(file, mode, *arguments, **options)


def _os_open(original: Function, path: Any, flags: int, *arguments: Any, **options: Any) -> Any:
    """What tempfile makes must be on the disk. It is judged by its contents when it is renamed."""
    place = for_writing(path, flags, is_binary=not flags & os.O_EXCL) if flags & _WRITING else actual(path)
    return _at(place, path, original, flags, *arguments, **options)


def _at(place: Any, path: Any, function: Function, *arguments: Any, **options: Any) -> Any:
    try:
        with on_disk():
            return function(place, *arguments, **options)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _reading(original: Function, path: Any, *arguments: Any, follow: bool = True, **options: Any) -> Any:
    return _at(actual(path, follow and options.get("follow_symlinks", True)), path, original, *arguments, **options)


def _stamping(original: Function, path: Any, *arguments: Any, **options: Any) -> None:
    """A resume may go by the files' times."""
    place = view.place(name_of(path))
    if place.startswith(view.journal.scratch) or not view.is_protected(place):
        _reading(original, path, *arguments, **options)


def _truncate(original: Function, path: Any, length: int) -> None:
    original(for_writing(path, os.O_WRONLY), length)


def _mkdir(original: Function, path: Any, mode: int = 0o777, **options: Any) -> None:
    view.make_folder(name_of(path, follow=False), mode)


def _remove(original: Function, path: Any, **options: Any) -> None:
    if _is_for_a_cache(path):
        return original(path)
    return view.remove(name_of(path, follow=False))


def _rmdir(original: Function, path: Any, **options: Any) -> None:
    name = name_of(path, follow=False)
    if view.is_folder(name):
        view.remove_folder(name)
    else:
        _at(view.place(name), path, original)  # For its error.


def _rmtree(original: Function, path: Any, *arguments: Any, **options: Any) -> None:
    name = name_of(path, follow=False)
    if _is_for_a_cache() or not view.remove_tree(name):
        original(actual(path, follow=False), *arguments, **options)


def _rename(original: Function, src: Any, dst: Any, **options: Any) -> None:
    if _is_for_a_cache(dst):
        return original(src, dst)
    return view.move(name_of(src, follow=False), name_of(dst, follow=False))


def _symlink(original: Function, src: Any, dst: Any, *arguments: Any, **options: Any) -> None:
    if _is_for_a_cache(dst):
        return original(src, dst)
    return view.make_link(os.fsdecode(src), name_of(dst, follow=False))


def _link(original: Function, src: Any, dst: Any, **options: Any) -> None:
    old, new = name_of(src), name_of(dst, follow=False)
    if old not in view.journal.places and new not in view.journal.places and not view.is_invented(old):
        return original(src, dst, **options)
    if view.exists(new):
        raise FileExistsError(f"File exists: {dst}")
    view.journal.put("saves", new, True)
    return view.journal.put("places", new, view.place(old))


def _copyfile(original: Function, src: Any, dst: Any, **options: Any) -> Any:
    old, new = name_of(src), name_of(dst)
    if _is_for_a_cache(dst):
        return original(src, dst, **options)
    if not options.get("follow_symlinks", True) and os.path.islink(link := actual(src, follow=False)):
        _symlink(os.symlink, os.readlink(link), dst)
    elif view.exists(old) and (view.is_invented(old) or os.path.dirname(old) in view.journal.saves):
        note(f"Copying {old} to {new}")
        if old in view.journal.places or old in view.journal.made:
            original(view.place(old), view.for_save(new))
        else:  # The real file that a skipped save would have replaced, which may be large.
            view.journal.put("saves", new, True)
            view.journal.put("places", new, old)
    else:
        os.stat(actual(src))  # Before anything is made.
        original(actual(src), for_writing(dst, OVERWRITE, is_real=True))
    return dst


def _listdir(original: Function, path: Any) -> Any:
    if not view.changes_in(name_of(path)):
        return _reading(original, path)
    names = list(map(os.path.basename, view.children(name_of(path))))
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


def _scandir(original: Function, path: Any) -> Any:
    if not view.changes_in(name_of(path)) and actual(path) is path:
        return original(path)
    return listing.Entries(os.fspath(path), _listdir(os.listdir, path))


def _call(replacement: Function, original: Function, first: str, /, *arguments: Any, **options: Any) -> Any:
    """Calls that give a descriptor pass by. ``first`` is the keyword of the path."""
    path = arguments[0] if arguments else options.get(first, os.curdir)
    has_descriptor = any(name.endswith("dir_fd") and value is not None for name, value in options.items())
    if getattr(_thread, "is_on_disk", False) or has_descriptor or not is_path(path):
        return original(*arguments, **options)
    options.pop(first, None)
    try:
        # A script's own opener must meet the replaced os.open.
        with contextlib.nullcontext() if replacement is _open else on_disk():
            return replacement(original, path, *arguments[1:], **options)
    except OSError as error:
        error.__traceback__ = None  # These frames would make the script's error look like the guard's.
        raise


def _replace(owner: Any, name: str, replacement: Function, first: str = "path") -> None:
    original = getattr(owner, name)
    # Unlike a function, and like the built-in that it replaces, a partial is not bound when a class keeps it.
    wrapper = functools.update_wrapper(functools.partial(_call, replacement, original, first), original)
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)  # Python 3.13.
    keepers = [*map(sys.modules.get, ("tarfile", "bz2")), getattr(pathlib, "_NormalAccessor", None), globber]
    for holder in filter(None, (owner, builtins, *keepers)):
        for key, value in list(vars(holder).items()):
            if getattr(value, "__func__", value) is original and (holder is not owner or key == name):
                setattr(holder, key, staticmethod(wrapper) if isinstance(holder, type) else wrapper)
    for able in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
        if original in able:
            able.add(wrapper)


_OF_OS: dict[Callable[..., Any], tuple[str, ...]] = {
    _os_open: ("open",),
    _reading: ("stat", "access", "listxattr", "getxattr"),
    functools.partial(_reading, follow=False): ("lstat", "readlink"),
    _stamping: ("chmod", "utime", "setxattr"),
    _truncate: ("truncate",),
    _mkdir: ("mkdir",),
    _remove: ("remove", "unlink"),
    _rmdir: ("rmdir",),
    _listdir: ("listdir",),
    _scandir: ("scandir",),
}


def install(scratch: str) -> None:
    global view
    view = View(Journal(os.path.realpath(scratch)), note)
    for replacement, names in _OF_OS.items():
        for name in filter(functools.partial(hasattr, os), names):
            _replace(os, name, replacement)
    for name, replacement in {"rename": _rename, "replace": _rename, "symlink": _symlink, "link": _link}.items():
        _replace(os, name, replacement, "src")
    _replace(io, "open", _open, "file")
    _replace(shutil, "rmtree", _rmtree)
    _replace(shutil, "copyfile", _copyfile, "src")
