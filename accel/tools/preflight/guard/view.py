"""The files as the script sees them: the disk, under a layer in the scratch folder that takes what must not happen.

A *name* is an absolute path with its links followed, and its *place* is where the contents really are. Three rules:

1. Invented weights, and the records that would go with them, are written to the layer.
2. A checkpoint or a record that this rehearsal did not make is overwritten, moved and deleted only in the layer.
3. Everything else happens on the disk.

The functions of ``os`` that are called here must act on the disk itself.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable

from accel.tools.preflight.guard import leftovers, recognising
from accel.tools.preflight.guard.journal import Journal

_MOST_LINKS = 40


class View:
    def __init__(self, journal: Journal, note: Callable[[str], None]) -> None:
        self.journal, self._note = journal, note
        self._nowhere = os.path.join(journal.scratch, "deleted", "file")

    # Reading.

    def place(self, name: str) -> str:
        places = self.journal.places
        return places.get(name) or (self._nowhere if os.path.dirname(name) in places else name)

    def name_of(self, path: str, follow: bool = True) -> str:
        """``realpath``, through the layer's links too. ``follow`` says whether a link at the end counts."""
        name, links = os.sep, 0
        parts = [
            part for part in reversed((path if os.path.isabs(path) else f"{os.getcwd()}/{path}").split("/")) if part
        ]
        while parts:
            step = os.path.normpath(os.path.join(name, parts.pop()))
            if (parts or follow) and links < _MOST_LINKS and os.path.islink(self.place(step)):
                target = os.readlink(self.place(step))
                parts += filter(None, reversed(target.split("/")))
                step, links = os.sep if os.path.isabs(target) else name, links + 1
            name = step
        return name

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.place(name))

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.place(name)) and not os.path.islink(self.place(name))

    def changes_in(self, folder: str) -> dict[str, bool]:
        """The entries that the layer decides, and whether each exists."""
        names = [name for name in list(self.journal.places) if os.path.dirname(name) == folder]
        return {os.path.basename(name): self.exists(name) for name in names}

    def children(self, folder: str) -> list[str]:
        entries = dict.fromkeys(os.listdir(self.place(folder)), True) | self.changes_in(folder)
        return [os.path.join(folder, entry) for entry, exists in entries.items() if exists]

    # Whose a file is.

    def _is_own(self, name: str) -> bool:
        """Its age would not tell, since another job may be saving here. Native code writes unseen."""
        if name in self.journal.made:
            return True
        while name != (name := os.path.dirname(name)):
            if self.journal.made.get(name) == "temporary folder":
                return True
        return False

    def _is_others(self, name: str) -> bool:
        return os.path.lexists(name) and not self._is_own(name)

    def has_checkpoint_in(self, folder: str) -> bool:
        return any(map(self._is_others, recognising.checkpoints_near(folder)))

    def is_protected(self, name: str) -> bool:
        if not self._is_others(name):
            return False
        if recognising.is_checkpoint(name) or (os.path.islink(name) and self.has_checkpoint_in(name)):
            return True
        is_ordinary = os.path.isfile(name) or os.path.islink(name)
        if not is_ordinary or not recognising.is_record(name):
            return False
        return recognising.is_named_like_a_checkpoint(name) or self.has_checkpoint_in(os.path.dirname(name))

    def _is_in_a_checkpoint(self, name: str) -> bool:
        """One may be deleted file by file, its vocabulary and its logs too."""
        folder = os.path.dirname(name)
        if not self._is_others(name) or not os.path.isfile(name) or leftovers.is_shared(folder):
            return False
        return any(map(self._is_others, recognising.checkpoints_near(folder, depth=1)))

    def is_layered(self, name: str) -> bool:
        """Whether what is put at this name goes to the layer, whatever it is."""
        if name in self.journal.places or self._is_blocked(os.path.dirname(name)):
            return True
        return self.is_protected(name) or leftovers.goes_with_a_save(self.journal, name)

    def is_invented(self, name: str) -> bool:
        is_part = name in self.journal.made and leftovers.is_left_over(self.journal, name)
        return self.exists(name) and (is_part or name in self.journal.saves)

    def _needs_care(self, folder: str) -> bool:
        inside = (*self.journal.places, *self.journal.saves)
        if any((name + os.sep).startswith(folder + os.sep) for name in inside):
            return True
        files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        is_named = recognising.is_named_like_a_checkpoint(folder)  # Its format may be the script's own.
        return any(self._is_others(name) and (is_named or recognising.is_checkpoint(name)) for name in files)

    # Writing.

    def weights_leave_torch(self) -> None:
        """From now on any binary file may receive them, even one that is already open."""
        self.journal.mark("before_export", list(self.journal.made))

    def training_begins(self) -> None:
        """What the script has prepared by now, such as a corpus's ``meta.pkl``, describes no later save."""
        early = (
            name
            for name in list(self.journal.made)
            if leftovers.is_shared(os.path.dirname(name)) or not leftovers.is_left_over(self.journal, name)
        )
        self.journal.mark("before_training", early)

    def _new_place(self, name: str) -> str:
        place = os.path.join(self.journal.scratch, f"{uuid.uuid4().hex}-{os.path.basename(name)[-50:]}")
        self.journal.put("places", name, place)
        return place

    def divert(self, name: str, keep_contents: bool = False) -> str:
        """The file in the layer that stands for ``name`` from now on."""
        before = self.place(name)
        if os.path.dirname(before) == self.journal.scratch:
            return before
        place = self._new_place(name)
        if keep_contents and os.path.isfile(before):
            shutil.copyfile(before, place)
        return place

    def for_save(self, name: str) -> str:
        self.journal.put("saves", name, True)
        return self.divert(name)

    def for_writing(self, name: str, flags: int, is_binary: bool, is_real: bool = False) -> str:
        """The place to open. ``is_real`` vouches for what will be written."""
        before, exists = self.place(name), self.exists(name)
        if exists and (flags & os.O_EXCL or not os.path.isfile(before)):
            return before
        if not exists and not (flags & os.O_CREAT and self.is_folder(os.path.dirname(name))):
            return before
        is_binary = is_binary and not recognising.is_log(name)
        may_be_weights = is_binary and not is_real and bool(self.journal.before_export)
        # Weights in a format of the script's own cannot be recognised.
        is_overwritten = is_binary and bool(flags & os.O_TRUNC) and self._is_others(name)
        if may_be_weights or is_overwritten or self.is_layered(name):
            if is_binary:
                self.journal.put("saves", name, True)
            if may_be_weights or name not in self.journal.places:
                self._note(f"Writing {name}")
            return self.divert(name, keep_contents=not flags & os.O_TRUNC)
        if not exists or name in self.journal.made:
            self._made(name, "data" if is_real else "file")
        return name

    def _made(self, name: str, kind: str) -> None:
        self.put_on_disk(os.path.dirname(name))
        self.journal.put("made", name, kind)

    def _is_blocked(self, folder: str) -> bool:
        """Whether a link or a file that the script believes deleted keeps a folder off the disk."""
        if folder not in self.journal.places:
            return False
        return os.path.islink(folder) or os.path.isfile(folder) or self._is_blocked(os.path.dirname(folder))

    def put_on_disk(self, folder: str) -> None:
        """Something real is about to go into a folder, which may be only in the layer."""
        if folder in self.journal.places and self.is_folder(folder) and not self._is_blocked(folder):
            if not os.path.isdir(folder):
                self._made(folder, "folder")
                os.mkdir(folder)
            self.journal.put("places", folder, None)

    def pretend_folder(self, name: str) -> None:
        if not self.exists(name):
            self.pretend_folder(os.path.dirname(name))
            os.mkdir(self._new_place(name))

    def make_folder(self, name: str, mode: int) -> None:
        if self.exists(name):
            self.put_on_disk(name)  # As after makedirs(exist_ok=True), native code may count on it.
            raise _error(errno.EEXIST, name)
        if name in self.journal.places or self._is_blocked(os.path.dirname(name)):
            self.pretend_folder(name)
            self.put_on_disk(name)
        else:
            self.put_on_disk(os.path.dirname(name))
            os.mkdir(name, mode)
            self._made(name, "temporary folder" if mode == 0o700 else "folder")  # As mkdtemp makes it.

    def make_link(self, target: str, name: str) -> None:
        if self.exists(name) or not self.is_folder(os.path.dirname(name)):
            raise _error(errno.EEXIST if self.exists(name) else errno.ENOENT, name)
        goal = self.name_of(os.path.join(os.path.dirname(name), target))
        is_to_a_save = goal in self.journal.saves or goal in map(os.path.dirname, list(self.journal.saves))
        if is_to_a_save or goal in self.journal.places or self.is_layered(name):
            self._note(f"Linking {name} to {target}")
            os.symlink(target, self._new_place(name))
        else:
            self._made(name, "file")
            os.symlink(target, name)

    # Deleting and moving.

    def remove(self, name: str) -> None:
        if not self.exists(name) and name in self.journal.saves:
            return
        if not self.exists(name) or self.is_folder(name):
            raise _error(errno.EISDIR if self.exists(name) else errno.ENOENT, name)
        is_kept = self.is_protected(name) or self._is_in_a_checkpoint(name)
        if is_kept:
            self._note(f"Deleting {name}")
        self._forget(name, is_kept or name in self.journal.places)

    def remove_folder(self, name: str) -> None:
        if self.children(name):
            raise _error(errno.ENOTEMPTY, name)
        self._forget(name, name in self.journal.places or bool(os.listdir(name)))

    def _forget(self, name: str, keep_others: bool) -> None:
        """Take one entry out of the view, and off the disk if it may go."""
        delete = os.rmdir if os.path.isdir(name) and not os.path.islink(name) else os.remove
        if not keep_others:
            delete(name)
        elif self._is_own(name):
            with contextlib.suppress(OSError):
                delete(name)
        is_left = os.path.lexists(name)
        self.journal.put("places", name, self._nowhere if is_left else None)
        if not is_left:
            self.journal.put("made", name, None)

    def remove_tree(self, name: str) -> bool:
        """False if nothing in it matters here, and it is still to be deleted."""
        if not self.is_folder(name) or not self._needs_care(name):
            return not self.exists(name) and name in self.journal.saves
        if self._is_others(name):
            self._note(f"Deleting {name}")
        self._forget_tree(name)
        return True

    def _forget_tree(self, name: str) -> None:
        for child in self.children(name) if self.is_folder(name) else ():
            self._forget_tree(child)
        self._forget(name, keep_others=True)

    def move(self, old: str, new: str) -> None:
        if not self.exists(old) or not self.is_folder(os.path.dirname(new)):
            raise _error(errno.ENOENT, new if self.exists(old) else old)
        if old == new:
            return
        if self.exists(new) and self.is_folder(new) != self.is_folder(old):
            raise _error(errno.EISDIR if self.is_folder(new) else errno.ENOTDIR, new)
        if self.is_folder(new) and self.children(new):
            raise _error(errno.ENOTEMPTY, new)
        if self.is_folder(old):
            is_layered = self._needs_care(old) or self._needs_care(new)
        else:
            is_layered = self.is_invented(old) or old in self.journal.places or self.is_protected(old)
            is_layered = is_layered or self.is_layered(new)
        if is_layered:
            self._note(f"Moving {old} to {new}")
            self._alias(old, new)
            self._forget_tree(old)
            return
        is_own = self._is_own(old) and not self._is_others(new)  # A file that was there before is never taken away.
        self.put_on_disk(os.path.dirname(new))
        os.replace(old, new)
        inside = (
            [name for name in list(self.journal.made) if name.startswith(old + os.sep)] if os.path.isdir(new) else []
        )
        for name in (old, *inside):
            kind = self.journal.made.get(name, "file") if is_own else None
            self.journal.put("made", new + name.removeprefix(old), kind)
            for moment in ("before_training", "before_export"):
                self.journal.put(moment, new + name.removeprefix(old), getattr(self.journal, moment).get(name))
            self.journal.put("made", name, None)

    def _alias(self, old: str, new: str) -> None:
        if leftovers.may_hold_weights(self.journal, old):
            self.journal.put("saves", new, True)
        if self.is_folder(old):
            self.pretend_folder(new)
            for child in self.children(old):
                self._alias(child, os.path.join(new, os.path.basename(child)))
        elif self._is_own(old) and old not in self.journal.places:
            shutil.move(old, self._new_place(new))
        else:
            self.journal.put("places", new, self.place(old))


def _error(number: int, name: str) -> OSError:
    return OSError(number, os.strerror(number), name)
