"""Taking away what a script made around its skipped saves, so that no later run tries to resume from it."""

from __future__ import annotations

import contextlib
import os

from accel.tools.preflight.guard import recognising
from accel.tools.preflight.guard.journal import Journal, signature


def is_shared(folder: str) -> bool:
    """The working folder, and those above it, hold much besides checkpoints."""
    return (os.getcwd() + os.sep).startswith(os.path.join(folder, ""))


def goes_with_a_save(journal: Journal, name: str) -> bool:
    """Whether a new file or link describes a skipped save, as ``latest`` and ``step-3/meta.json`` do."""
    if not journal.saves or recognising.is_log(name):
        return False
    folder, saves = os.path.dirname(name), list(journal.saves)
    if recognising.is_record(name) and _stem(name) in (*saves, *map(_stem, saves)):
        return True
    holders = {*saves, *map(os.path.dirname, saves)}
    if folder in holders and not is_shared(folder):
        is_the_checkpoint = folder in journal.made and recognising.is_named_like_a_checkpoint(folder)
        return is_the_checkpoint or recognising.is_record(name)
    is_above = any(path.startswith(os.path.join(folder, "")) for path in saves)
    return (is_above or folder == os.getcwd()) and recognising.is_named_like_a_checkpoint(name)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def may_hold_weights(journal: Journal, name: str) -> bool:
    """Whether a file was given a save, or binary contents after weights left torch, as a temporary one may be."""
    if name in journal.saves:
        return True
    has_changed = bool(journal.before_export) and journal.before_export.get(name) != signature(name)
    return has_changed and journal.made.get(name) == "file" and recognising.is_binary(name)


def is_left_over(journal: Journal, name: str) -> bool:
    """For a file that the rehearsal made."""
    is_early = journal.before_training.get(name) == signature(name)
    return may_hold_weights(journal, name) or (not is_early and goes_with_a_save(journal, name))


def files(journal: Journal) -> list[str]:
    made = list(journal.made.items())
    return [
        name for name, kind in made if "folder" not in kind and os.path.lexists(name) and is_left_over(journal, name)
    ]


def remove(scratch: str) -> None:
    """It touches only what the rehearsal made, and may be called again."""
    journal = Journal(scratch)
    for name in files(journal):
        with contextlib.suppress(OSError):
            os.remove(name)
            journal.put("made", name, None)
    for name in sorted(journal.made, reverse=True):  # Inner folders first.
        if "folder" in journal.made[name]:
            with contextlib.suppress(OSError):  # One that holds a log, or another job's file, stays.
                os.rmdir(name)
