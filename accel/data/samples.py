"""Reading tokenised samples, in whatever form they come, into flat arrays."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.errors import ArgumentError

_INTEGER_FIELDS = ("input_ids", "labels", "attention_mask")
_FORMS = "Pass token lists, dicts with input_ids, a tokenizer's output or a tokenised datasets.Dataset."

# Each field's values end to end, in blocks that hold whole samples, so that Arrow's memory need not be copied.
Fields = dict[str, list[np.ndarray]]


class Samples(NamedTuple):
    fields: Fields
    lengths: np.ndarray
    stripped: int = 0  # Tokens that the samples' own attention_mask marked as padding.


def read_samples(source: Any, advance: Callable[[int], object] = int) -> Samples:
    """Check the samples and flatten them. ``advance`` is told how many more have been read, for a progress bar."""
    samples = _read_arrow(source, advance) or _read_records(_records(source), advance)
    if any(block.min(initial=0) < 0 for block in samples.fields["input_ids"]):
        sample = _first_sample(samples, np.concatenate(samples.fields["input_ids"]) < 0)
        raise ArgumentError(f"Sample {sample} has a negative token in input_ids. Put -100 in labels only.")
    return _strip_padding(samples)


def count_samples(source: Any) -> int | None:
    source = source.get("input_ids") if isinstance(source, Mapping) else source
    return len(source) if isinstance(source, Sized) else None


def _first_sample(samples: Samples, flags: np.ndarray) -> int:
    """The index of the sample that holds the first flagged token."""
    return int(np.searchsorted(np.cumsum(samples.lengths), flags.argmax(), side="right"))


def _strip_padding(samples: Samples) -> Samples:
    blocks = samples.fields.pop("attention_mask", [])
    if all((block == 1).all() for block in blocks):
        return samples
    mask = np.concatenate(blocks)
    if (odd := (mask != 0) & (mask != 1)).any():
        raise ArgumentError(
            f"The attention_mask of sample {_first_sample(samples, odd)} holds {mask[odd][0]}. "
            "Use 1 for a token and 0 for padding."
        )
    keep = mask == 1
    ends = np.searchsorted(np.flatnonzero(keep), np.cumsum(samples.lengths))
    fields = {name: [np.concatenate(blocks)[keep]] for name, blocks in samples.fields.items()}
    return Samples(fields, np.diff(ends, prepend=0), len(keep) - int(ends[-1]))


def is_batch_of_map(source: Any) -> bool:
    """Whether this is the batch that ``Dataset.map`` passes: ``LazyBatch``, in datasets/formatting/formatting.py."""
    return isinstance(source, getattr(sys.modules.get("datasets.formatting.formatting"), "LazyBatch", ()))


def _arrow_tables(source: Any) -> Iterable[Any]:
    """The Arrow tables behind a Dataset or a batch of its map(), if they are what reading it would give."""
    if is_batch_of_map(source):
        # A column that has been turned into Python lists may have been edited. Otherwise avoid that slow step.
        is_unread = getattr(source, "keys_to_format", None) == set(source)
        return [source.pa_table.select(list(source))] if is_unread else ()
    dataset_class: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if not isinstance(source, dataset_class) or source.format["type"] == "custom":
        return ()
    shown = None if source.format["output_all_columns"] else source.format["columns"]
    return source.with_format("arrow", columns=shown).iter(batch_size=100_000)


def _token_columns(schema: Any) -> list[str] | None:
    """The columns that hold a list of numbers per sample, or None if the schema is not that of valid samples."""
    import pyarrow as pa

    names = []
    for column in schema:
        item = getattr(column.type, "value_type", column.type)
        numeric = pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)
        is_list = item != column.type
        if column.name in _INTEGER_FIELDS and not (is_list and pa.types.is_integer(item)):
            return None
        if is_list and numeric:
            names.append(column.name)
    return names if "input_ids" in names and "position_ids" not in schema.names else None


def _read_arrow(source: Any, advance: Callable[[int], object]) -> Samples | None:
    """The fast path. It gives None for anything but well-formed Arrow data, and ``_read_records`` takes over."""
    fields: Fields = {}
    lengths = []
    for table in _arrow_tables(source):
        from pyarrow import compute

        if not len(table) or (names := _token_columns(table.schema)) is None:
            return None
        sizes = {}
        for name in names:
            values = [chunk.flatten() for chunk in table[name].chunks]
            if table[name].null_count or any(flat.null_count for flat in values):
                return None
            fields.setdefault(name, []).extend(flat.to_numpy(zero_copy_only=False) for flat in values)
            sizes[name] = compute.list_value_length(table[name]).to_numpy()
        if not all(np.array_equal(size, sizes["input_ids"]) for size in sizes.values()):
            return None
        lengths.append(sizes["input_ids"])
        advance(len(table))
    return Samples(fields, np.concatenate(lengths, dtype=np.int64)) if lengths else None


def _records(source: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(source, Mapping):
        if "input_ids" not in source:
            raise ArgumentError(f"The samples have {list(source)} but no input_ids. Tokenise them, or pick a split.")
        columns = {name: source[name] for name in source}
        sizes = {name: len(column) if isinstance(column, Sized) else None for name, column in columns.items()}
        if None in sizes.values() or len(set(sizes.values())) > 1:
            raise ArgumentError(f"Each column must have one entry per sample, but their lengths are {sizes}.")
        return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    if isinstance(source, (str, bytes)) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise ArgumentError(f"The samples are of type {type(source).__name__}. {_FORMS}")
    # A map-style dataset need not raise IndexError at its end, and would then be iterated for ever.
    items = source if isinstance(source, Iterable) else map(source.__getitem__, range(len(source)))
    return (item if isinstance(item, Mapping) else {"input_ids": item} for item in items)


def _numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype is torch.bfloat16 else value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if array.ndim == 1 and array.dtype.kind in "biuf" else None


def _aligned_fields(index: int, record: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The record's lists of numbers. Text and scalars belong to no token, so they have no place in a row."""
    if "input_ids" not in record:
        raise ArgumentError(f"Sample {index} has {list(record)} but no input_ids. Tokenise it first.")
    if "position_ids" in record:
        raise ArgumentError(f"Sample {index} has position_ids, which packing would replace. Remove that field.")
    arrays = {name: array for name, value in record.items() if (array := _numbers(value)) is not None}
    for name in _INTEGER_FIELDS:
        array = arrays.get(name)
        kinds = "biuf" if name == "attention_mask" else "iu"  # NumPy's codes for bool, int, unsigned and float.
        if name in record and (array is None or (array.size and array.dtype.kind not in kinds)):
            raise ArgumentError(
                f"The {name} of sample {index} must be a flat list of integers, but is {record[name]!r:.60}. {_FORMS}"
            )
    size = len(arrays["input_ids"])
    for name, array in arrays.items():
        if len(array) != size and (len(array) or name in _INTEGER_FIELDS):
            raise ArgumentError(
                f"Sample {index} has {size} input_ids but {len(array)} {name}. "
                "Give that field one value per token, or remove it."
            )
    return {name: array for name, array in arrays.items() if len(array)}


def _read_records(records: Iterable[Mapping[str, Any]], advance: Callable[[int], object]) -> Samples:
    parts: Fields = {}
    lengths = []
    for index, record in enumerate(records):
        arrays = _aligned_fields(index, record)
        if arrays and parts and arrays.keys() != parts.keys():
            raise ArgumentError(
                f"Sample {index} has the fields {sorted(arrays)}, but earlier ones have {sorted(parts)}. "
                "Give every sample the same lists of numbers."
            )
        for name, array in arrays.items():
            parts.setdefault(name, []).append(array)
        lengths.append(len(arrays.get("input_ids", ())))
        advance(1)
    fields = {name: [np.concatenate(arrays)] for name, arrays in parts.items()}
    return Samples(fields or {"input_ids": []}, np.array(lengths, dtype=np.int64))
