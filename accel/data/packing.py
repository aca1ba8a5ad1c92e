"""Packing whole samples into as few rows as best fit finds."""

import bisect
from typing import Any

import numpy as np

from accel.data.rows import OVERFLOW_POLICIES, PackedRows, check_row_options, concat_ranges, cut_to_fit
from accel.data.samples import read_samples
from accel.errors import require_choice


def pack(
    samples: Any, length: int, *, overflow: str = "error", pad_token_id: int = 0, dense_mask: bool = True
) -> PackedRows:
    """Pack whole samples into few rows of equal length, by best-fit decreasing. The result is the same on every rank.

    Args:
        samples: Token lists, arrays or tensors; dicts with ``input_ids``; a dict of columns; or a ``datasets.Dataset``.
            Other fields with one number per token, such as ``labels``, are packed along. Tokens whose
            ``attention_mask`` is 0 are removed.
        length: The number of tokens in a row.
        overflow: What to do with a sample that is longer than a row: ``"error"``, ``"split"`` or ``"truncate"``.
        pad_token_id: What fills the end of a row.
        dense_mask: False gives rows no ``attention_mask``. The model must then tell documents by their positions.

    Returns:
        A dataset for the Trainer or a DataLoader. Its rows come longest document first, so shuffle them for training.

    Raises:
        ArgumentError: A sample is malformed or too long, there are no tokens, or an option is invalid. Rows of more
            than 16,384 tokens need ``dense_mask=False``.
    """
    length = check_row_options("length", length, pad_token_id, dense_mask)
    require_choice("overflow", overflow, OVERFLOW_POLICIES)
    read = read_samples(samples)
    pieces = cut_to_fit(read.lengths, length, overflow)
    return PackedRows(read, pieces, _best_fit(pieces.sizes, length), length, pad_token_id, dense_mask)


def _best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each piece's offset in the rows, laid end to end, by best-fit decreasing.

    Pieces of one size are interchangeable, and so are rows with the same room. Placing them in bulk makes the number of
    steps depend on the distinct sizes rather than on the samples.
    """
    rows_with: dict[int, list[int]] = {}  # The open rows, by the room that is left in them.
    rooms: list[int] = []  # The keys of rows_with, sorted.
    row_count = 0
    filled: list[int] = []  # The rows of every step, one step after another.
    steps: list[tuple[int, int, int]] = []  # (Number of rows, pieces put in each, column of the first piece).
    distinct, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            tightest = bisect.bisect_left(rooms, size)
            room = rooms[tightest] if tightest < len(rooms) else length
            each = min(room // size, left)  # A row that took one piece is the best fit for the next too.
            wanted = left // each
            if room == length:  # No open row has room, so start new ones.
                rows = list(range(row_count, row_count + wanted))
                row_count += wanted
            else:
                rows = rows_with[room][-wanted:]
                del rows_with[room][-wanted:]
                if not rows_with[room]:
                    del rows_with[room], rooms[tightest]
            filled += rows
            steps.append((len(rows), each, length - room))
            left -= len(rows) * each
            if room := room - size * each:
                if room not in rows_with:
                    bisect.insort(rooms, room)
                rows_with.setdefault(room, []).extend(rows)

    row_counts, per_row, columns = np.array(steps, dtype=np.int64).reshape(-1, 3).T
    per_row = np.repeat(per_row, row_counts)
    starts = np.array(filled) * length + np.repeat(columns, row_counts)
    # Longest first, as they were placed. The key has the narrowest type, since NumPy sorts 16 bits in linear time.
    order = np.argsort((length - sizes).astype(np.min_scalar_type(length)), kind="stable")
    places = np.empty_like(sizes)
    places[order] = np.repeat(starts, per_row) + concat_ranges(per_row) * sizes[order]
    return places
