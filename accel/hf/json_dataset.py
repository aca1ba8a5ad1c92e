"""JSON files as a cached ``datasets.Dataset``."""

import contextlib
import glob
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from accel.distributed.communicator import Communicator
from accel.errors import ArgumentError, require_extra
from accel.files import replacing
from accel.hf.records import Value, read_records
from accel.launch import ranks

with require_extra("hf"):
    import datasets
    import pyarrow as pa

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_CACHE_VERSION = 2
_GROUP_AND_OTHERS_READ = 0o044


def load_json_dataset(
    files: Files | Mapping[str, Files], cache_dir: str | os.PathLike[str] | None = None, *, field: str | None = None
) -> Any:
    """Load JSON or JSON Lines files, compressed or not, as a memory-mapped dataset that is cached by their contents.

    Every rank must call, and an error on one is raised on all. Rank 0 builds the cache while the others wait, then the
    first rank of any node that cannot see it. Do not wrap the call in ``rank_0_first``.

    Args:
        files: A path or a glob pattern, several of them, or a mapping from the names of splits to such.
        cache_dir: Where to keep the cache. By default, in that of ``datasets``.
        field: The key that holds the records, as in ``{"data": [...]}``.

    Returns:
        A ``datasets.Dataset``, or a ``DatasetDict`` for a mapping.

    Raises:
        ArgumentError: A file is missing or unreadable, or a record is invalid or would be altered. For a record, the
            message gives its file and line.
    """
    if isinstance(files, Mapping):
        splits = {name: load_json_dataset(part, cache_dir, field=field) for name, part in files.items()}
        return datasets.DatasetDict(splits)
    comm = Communicator()
    comm.check_in("hf.load_json_dataset")
    dataset = None
    for my_turn in (ranks.is_rank_0, ranks.is_local_rank_0, lambda: True):
        with comm.raise_on_all_ranks():
            if dataset is None and my_turn():
                dataset = _load(_paths(files), Path(cache_dir or datasets.config.HF_DATASETS_CACHE), field)
    return dataset


def _paths(files: Any) -> list[Path]:
    paths = []
    for name in files if isinstance(files, Iterable) and not isinstance(files, str) else [files]:
        if not isinstance(name, (str, os.PathLike)):
            raise ArgumentError(
                f"files must be paths or glob patterns, but has {name!r:.60}. Pass file names, not their contents."
            )
        path = Path(name).expanduser()
        found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not (found := [match for match in found if match.is_file()]):
            raise ArgumentError(f"{path.absolute()} matches no file. Pass a file, or a pattern like 'data/*.jsonl'.")
        paths += found
    if not paths:
        raise ArgumentError("files is empty. Pass at least one JSON or JSON Lines file.")
    return paths


def _load(paths: list[Path], cache_dir: Path, field: str | None) -> Any:
    try:
        # Keyed by content: sizes and times miss a quick edit, and differ between nodes' copies.
        contents = (pa.memory_map(str(path)).read_buffer() for path in paths)
        digests = [(path.suffixes, hashlib.sha256(data).digest()) for path, data in zip(paths, contents, strict=True)]
        key = hashlib.sha256(repr((_CACHE_VERSION, hasattr(datasets, "Json"), field, digests)).encode())
        cache = cache_dir.expanduser().resolve() / "accel-json" / key.hexdigest()[:32] / "records.arrow"
        if not cache.exists():
            _build(paths, field, cache)
        _share(cache, paths)
        return datasets.Dataset.from_file(str(cache))
    except OSError as error:
        raise ArgumentError(f"{error}. The files must be readable, and cache_dir ({cache_dir}) writable.") from error


def _share(cache: Path, sources: list[Path]) -> None:
    """Let others read the cache only if they can read every source, and search each folder on the way to it."""
    readers = _GROUP_AND_OTHERS_READ
    for path in map(Path.resolve, sources):
        for entry in {path, *path.parents} - set(cache.parents):
            status = entry.stat()
            mode = status.st_mode if entry == path else status.st_mode << 2  # A folder's x bits count as r bits.
            allowed = mode & _GROUP_AND_OTHERS_READ
            is_comparable = allowed == _GROUP_AND_OTHERS_READ or status.st_gid == cache.stat().st_gid
            readers &= allowed if is_comparable else 0
    with contextlib.suppress(OSError):  # Another user's cache, or one on a read-only disk.
        cache.chmod(0o600 | readers)


def _build(paths: list[Path], field: str | None, cache: Path) -> None:
    """Two passes, so that a key or a type that first appears late still shapes the columns."""
    with replacing(cache, 0o600) as temporary, tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
        files = [file for path in paths for file in _unpack(path, scratch)]
        row_type = pa.struct([])
        for batch in _batches(read_records(files, field), row_type):
            row_type = batch.type
        if not row_type.num_fields:
            raise ArgumentError(f"{paths[0]} holds no records, or only empty ones. Pass files with data.")
        with temporary.open("wb") as stream, pa.ipc.new_stream(stream, pa.schema(list(row_type))) as writer:
            for batch in _batches(read_records(files, field), row_type):
                writer.write_batch(pa.RecordBatch.from_struct_array(batch))


def _unpack(path: Path, scratch: str) -> list[tuple[Path, str]]:
    """The file, or the files that it holds in compressed form, each with its name for messages."""
    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=scratch))
    try:
        top = Path(manager.extract(str(path.absolute())))
    except Exception as error:  # Each compression library has its own.
        raise ArgumentError(f"{path} cannot be read ({error}). Check that it is whole.") from error
    files = map(Path, manager.iter_files(str(top)))
    return [(file, str(path / file.relative_to(top))) for file in files] if top.is_dir() else [(top, str(path))]


def _batches(records: Iterator[Value], row_type: Any, size: int = 1000) -> Iterator[Any]:
    """Struct arrays, each of a type that is wide enough for ``row_type`` and for every record so far."""
    while batch := list(itertools.islice(records, size)):
        try:
            arrays: Iterable[Any] = [_to_arrow([record.data for record in batch], row_type, ())]
        except (ValueError, TypeError, RecursionError) as error:
            if size == 1:
                cause = "this is not UTF-8. Save it as UTF-8." if isinstance(error, UnicodeError) else str(error)
                raise batch[0].error(cause) from None
            arrays = _batches(iter(batch), row_type, size=1)  # Finds the line, and splits text of over 2 GiB.
        for array in arrays:
            row_type = array.type
            yield array


def _to_arrow(values: list[Any], known: Any, path: tuple[str, ...]) -> Any:
    """Convert the values found at ``path`` to an array whose type is at least as wide as ``known``.

    This works one key at a time. Given whole records, Arrow would read a true among floats as 1.0:
    https://github.com/apache/arrow/issues/40909
    """
    # Arrow reads at most 64 levels back, and each list around a Json value doubles datasets' time to decode it.
    if len(path) == 60 or path.count("[]") == 12:
        return _to_json(values, path[0])
    kinds = set(map(type, values)) - {type(None)}
    name = ".".join(path)
    is_new = pa.types.is_null(known) and len(kinds) == 1
    nulls = (value is None for value in values)
    if kinds <= {dict} and (is_new or pa.types.is_struct(known)):
        types = {} if is_new else {field.name: field.type for field in known}
        types |= {key: pa.null() for value in values for key in value or () if key not in types}
        if not types:
            return pa.array(values, pa.struct([]))
        parts = [_to_arrow([(value or {}).get(key) for value in values], types[key], (*path, key)) for key in types]
        return pa.StructArray.from_arrays(parts, list(types), mask=pa.array(nulls, pa.bool_()))
    if kinds <= {list} and (is_new or pa.types.is_list(known)):
        items = list(itertools.chain.from_iterable(filter(None, values)))
        child = _to_arrow(items, pa.null() if is_new else known.value_type, (*path, "[]"))
        offsets = [0, *itertools.accumulate(len(value or ()) for value in values)]
        return pa.ListArray.from_arrays(offsets, child, mask=pa.array(nulls, pa.bool_()))
    schemas = [pa.schema({name: found}) for found in (known, *(pa.infer_type([kind()]) for kind in kinds))]
    try:
        return pa.array(values, pa.unify_schemas(schemas, promote_options="permissive")[0].type)
    except (OverflowError, pa.ArrowInvalid):
        raise ValueError(f"{name!r} has an integer that would lose digits. Write it as a string.") from None
    except pa.ArrowException:  # No one type holds them.
        return _to_json(values, name)


def _to_json(values: list[Any], name: str) -> Any:
    """Keep values of mixed types as JSON text, and refuse any that would not come back unchanged.

    ``Json`` in datasets/features/features.py would store the string "7" as the number 7, so this does the encoding. Its
    decoder reads 0.3 back as 0.30000000000000004, so this checks the round trip.
    """
    if not hasattr(datasets, "Json"):
        raise ValueError(f"{name!r} changes its type here. Give it one type throughout, or upgrade datasets.")
    texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    array = pa.array(texts, pa.json_())
    for value, text in zip(values, texts, strict=True):
        with contextlib.suppress(ValueError):  # Its decoder stops at 64 bits.
            if text is None or json.dumps(datasets.Json().decode_example(text)) == json.dumps(value):
                continue
        raise ValueError(f"{name!r} has mixed types, so datasets would alter {text:.60}. Give it one type, or null.")
    return array
