"""What a rehearsal has done to files. It is kept on disk, as the script's processes share it and may be killed."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable
from typing import Any


class Journal:
    """Tables whose keys are paths. ``put`` changes one for every process, and ``refresh`` shows others' changes."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self.places: dict[str, str] = {}  # Where the script's file really is. A deleted one is nowhere.
        self.made: dict[str, str] = {}  # What it really created: "file", "data", "folder" or "temporary folder".
        self.saves: dict[str, bool] = {}  # What it believes to be a checkpoint of its own.
        self.notes: dict[str, list[str]] = {}  # For the report.
        # Signatures of its files at two moments. The key "" says that the moment has come.
        self.before_training: dict[str, list[int]] = {}
        self.before_export: dict[str, list[int]] = {}  # When weights first left torch.
        self._file = os.open(os.path.join(scratch, "journal"), os.O_RDWR | os.O_APPEND | os.O_CREAT)
        self._position = 0
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)
        self.refresh()

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def put(self, table: str, key: str, value: Any) -> None:
        """None takes the key out."""
        if getattr(self, table).get(key) != value:
            os.write(self._file, json.dumps([table, key, value]).encode() + b"\n")
            self.refresh()

    def refresh(self) -> None:
        with self._lock:
            news = os.pread(self._file, os.fstat(self._file).st_size - self._position, self._position)
            news = news[: news.rfind(b"\n") + 1]
            for table, key, value in map(json.loads, news.splitlines()):
                if value is None:
                    getattr(self, table).pop(key, None)
                else:
                    getattr(self, table)[key] = value
            self._position += len(news)

    def mark(self, moment: str, names: Iterable[str]) -> None:
        if not getattr(self, moment):
            for name in ["", *names]:
                self.put(moment, name, signature(name))
            time.sleep(0.02)  # Files' times move in ticks.


def signature(name: str) -> list[int]:
    try:
        status = os.lstat(name)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]
