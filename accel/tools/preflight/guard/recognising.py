"""Telling checkpoints, and the records that a resume reads beside them, from logs and data."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator

_WEIGHTS = re.compile(
    r"\.(pt[h2]?|ckpt|safetensors|distcp|bin|gguf|onnx|pkl|pickle|joblib|msgpack|np[yz]|h5|hdf5|tar|nemo)(\.|$)"
)
# Zip as torch writes it, pickle, NumPy and HDF5. Then safetensors, whose header follows its length.
_BEGINNING = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|.{4}\0{4}\{\"", re.DOTALL)
_LOG = re.compile(r"\.(log|out|err|lock|png|jpe?g|svg|pdf|gif|html|wav|mp4|wandb)$|tfevents")
_LINES = (".txt", ".csv", ".tsv", ".jsonl")  # Logs and data, unless they are named like a checkpoint.
_SETTINGS = ("", ".json", ".yaml", ".yml", ".toml", ".md", ".metadata")
_WORDS = {
    *("checkpoint", "checkpoints", "ckpt", "snapshot", "latest", "last", "best", "final", "resume", "model", "weights"),
    *("step", "epoch", "iter", "iteration", "state", "states", "meta", "metadata", "progress", "done", "complete"),
    *("opt", "optim", "optimizer", "scheduler", "scaler", "rng", "ema", "args"),
}
_MOST_ENTRIES = 500  # A folder of data may hold millions.
_MOST_FOLDERS = 25


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", os.path.basename(name).lower()))


def is_named_like_a_checkpoint(name: str) -> bool:
    return not _WORDS.isdisjoint(_words(name))


def is_log(name: str) -> bool:
    if name.endswith(_LINES):
        return not name.endswith(".txt") or "log" in _words(name) or not is_named_like_a_checkpoint(name)
    return bool(_LOG.search(os.path.basename(name)))


def is_record(name: str) -> bool:
    """Whether a resume might read it, if it lay beside a checkpoint."""
    return not is_log(name) and (is_named_like_a_checkpoint(name) or os.path.splitext(name)[1] in _SETTINGS)


def _head(name: str) -> bytes:
    with contextlib.suppress(OSError), open(name, "rb") as file:
        return file.read(4096)
    return b""


def _may_be_weights(name: str) -> bool:
    return not is_log(name) and not name.endswith(".json") and os.path.isfile(name)  # Opening a pipe would block.


def is_binary(name: str) -> bool:
    return _may_be_weights(name) and bool(re.search(rb"[\0-\x08]", _head(name)))


def is_checkpoint(name: str) -> bool:
    """A file of data in one of these formats passes for one too."""
    return _may_be_weights(name) and bool(_WEIGHTS.search(os.path.basename(name)) or _BEGINNING.match(_head(name)))


def checkpoints_near(folder: str, depth: int = 2) -> Iterator[str]:
    """Those in a folder, and then those in its subfolders, as ``latest`` lies beside ``step-100/model.pt``."""
    try:
        with os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _MOST_ENTRIES))
    except OSError:
        return
    yield from (entry.path for entry in entries if is_checkpoint(entry.path))
    folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False) and not entry.name.startswith(".")]
    for entry in folders[:_MOST_FOLDERS] if depth > 1 else ():
        yield from checkpoints_near(entry.path, depth - 1)
