"""Rows of one length that hold several documents, and keep them apart."""

import bisect
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from accel.data.samples import Samples
from accel.errors import ArgumentError, require_choice, require_int

IGNORED_LABEL = -100
OVERFLOW_POLICIES = ("error", "split", "truncate")
_LONGEST_DENSE_ROW = 16384  # Its mask takes 1 GiB.


class Pieces(NamedTuple):
    """Runs of tokens that stay together, in the order of the input. Each is one document of a row."""

    samples: np.ndarray
    starts: np.ndarray  # Among all the samples' tokens, end to end.
    sizes: np.ndarray


class Report(NamedTuple):
    """What packing did. ``kept + dropped + stripped`` tokens came in, and ``kept + padded`` are in the rows.

    Attributes:
        rows: The number of rows.
        kept: The samples' tokens that are in the rows.
        padded: The padding tokens that were added.
        dropped: The tokens lost to truncation or to a dropped tail.
        stripped: The tokens that the samples' own ``attention_mask`` marked as padding.
        empty_samples: The samples that had no token.
    """

    rows: int
    kept: int
    padded: int
    dropped: int
    stripped: int
    empty_samples: int

    def __str__(self) -> str:
        text = f"{self.rows:,} row{'' if self.rows == 1 else 's'}: "
        text += f"{self.kept:,} tokens kept, {self.padded:,} padded, {self.dropped:,} dropped"
        text += f"; {self.stripped:,} of the input's padding stripped" if self.stripped else ""
        return text + (f"; {self.empty_samples:,} empty samples skipped" if self.empty_samples else "")


def concat_ranges(counts: np.ndarray) -> np.ndarray:
    """``range(count)`` for each count, end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def cut_to_fit(lengths: np.ndarray, limit: int, overflow: str, sample_name: str = "Sample {}") -> Pieces:
    """Cut samples of these lengths into pieces of at most ``limit`` tokens, as the ``overflow`` policy says."""
    if overflow == "error" and len(overlong := np.flatnonzero(lengths > limit)):
        raise ArgumentError(
            f"{sample_name.format(overlong[0])} has {lengths[overlong[0]]} tokens, but a row holds {limit} "
            f"({len(overlong)} of {len(lengths)} samples are too long, the longest {lengths.max()}). "
            "Use longer rows, overflow='split' to keep every token, or overflow='truncate' to drop the ends."
        )
    counts = (lengths + limit - 1) // limit if overflow == "split" else np.minimum(lengths, 1)
    samples = np.repeat(np.arange(len(lengths)), counts)
    offsets = concat_ranges(counts) * limit  # Of each piece within its sample.
    sample_starts = np.cumsum(lengths) - lengths
    return Pieces(samples, sample_starts[samples] + offsets, np.minimum(lengths[samples] - offsets, limit))


def make_row(fields: dict[str, np.ndarray], sizes: np.ndarray, length: int, pad_token_id: int) -> dict[str, np.ndarray]:
    """Pad the documents' joined fields to ``length``, and add positions and labels."""
    used = int(sizes.sum())
    row = {}
    for name, values in {"labels": fields["input_ids"], **fields}.items():
        padding = {"input_ids": pad_token_id, "labels": IGNORED_LABEL}.get(name, 0)
        is_integer = values.dtype.kind != "f" or name in ("input_ids", "labels")
        row[name] = np.full(length, padding, dtype=np.int64 if is_integer else np.float32)
        row[name][:used] = values
    row["position_ids"] = concat_ranges(np.append(sizes, length - used))
    # Models shift the labels, so a document's first token would be predicted from the end of the one before.
    row["labels"][row["position_ids"] == 0] = IGNORED_LABEL
    return row


def check_row_options(name: str, length: int, pad_token_id: int, dense_mask: bool) -> int:
    length = require_int(name, length, 1)
    require_int("pad_token_id", pad_token_id)
    require_choice("dense_mask", dense_mask, (True, False))
    if dense_mask and length > _LONGEST_DENSE_ROW:
        raise ArgumentError(
            f"With {name} {length}, each row's attention mask would take {4 * length**2 / 2**30:.1f} GiB. "
            "Pass dense_mask=False, and use a model that separates documents by their position_ids."
        )
    return length


class _Stream:
    """One field's values end to end, in blocks that stay where they are."""

    def __init__(self, blocks: list[np.ndarray]) -> None:
        self._blocks = blocks
        self._edges = [0, *itertools.accumulate(map(len, blocks))]

    def read(self, start: int, stop: int) -> np.ndarray:
        first = bisect.bisect_right(self._edges, start) - 1
        last = bisect.bisect_left(self._edges, stop)
        parts = zip(self._blocks[first:last], self._edges[first:last], strict=True)
        return np.concatenate([block[max(start - edge, 0) : stop - edge] for block, edge in parts])


class PackedRows(Dataset[dict[str, torch.Tensor]]):
    """A map-style dataset whose rows all have the same shapes, and are a causal language model's keyword arguments.

    A row holds ``input_ids``, unshifted ``labels`` and ``position_ids``. With ``dense_mask`` it also holds an additive
    ``[1, S, S]`` ``attention_mask`` that keeps its documents apart.

    Attributes:
        report: A ``Report`` of the tokens that were kept, padded and dropped.
    """

    def __init__(
        self, samples: Samples, pieces: Pieces, places: np.ndarray, length: int, pad_token_id: int, dense_mask: bool
    ) -> None:
        """``places`` says where each piece starts, counting through the rows end to end."""
        if not len(places):
            raise ArgumentError(f"There are no tokens in the {len(samples.lengths)} samples. Check the tokenisation.")
        self._length, self._pad_token_id, self._dense_mask = length, pad_token_id, dense_mask
        rows = int(places.max()) // length + 1
        kept = int(pieces.sizes.sum())
        dropped = int(samples.lengths.sum()) - kept
        empty = int((samples.lengths == 0).sum())
        self.report = Report(rows, kept, rows * length - kept, dropped, samples.stripped, empty)
        in_place = np.array_equal(places, pieces.starts)  # As in ConcatDataset, whose rows are read from the samples.
        self._fields = {
            name: _Stream(blocks if in_place else [_scatter(blocks, pieces, places, rows * length)])
            for name, blocks in samples.fields.items()
        }
        order = np.argsort(places)
        self._sizes, self._samples = pieces.sizes[order], pieces.samples[order]
        self._first_piece = np.searchsorted(places[order], np.arange(rows + 1) * length)

    def __len__(self) -> int:
        return self.report.rows

    def __repr__(self) -> str:
        return f"<{self.report}>"

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        sizes = self._sizes[self._pieces_of(index)]
        start = range(len(self))[index] * self._length  # The range resolves a negative index.
        fields = {name: stream.read(start, start + int(sizes.sum())) for name, stream in self._fields.items()}
        row = make_row(fields, sizes, self._length, self._pad_token_id)
        if self._dense_mask:
            row["attention_mask"] = _additive_mask(row["position_ids"])
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def boundaries(self, index: int) -> torch.Tensor:
        """Find where a row's documents start, for flash attention.

        Args:
            index: The row.

        Returns:
            ``cu_seqlens`` in int32: the start of each document, then the end of the last. Padding comes after that.

        Raises:
            ArgumentError: ``index`` is not an integer.
            IndexError: There is no such row.
        """
        ends = np.cumsum(self._sizes[self._pieces_of(index)])
        return torch.from_numpy(np.append(0, ends).astype(np.int32))

    def sample_indices(self, index: int) -> list[int]:
        """Trace a row's documents back to the input.

        Args:
            index: The row.

        Returns:
            For each document, the index of the sample that it came from.

        Raises:
            ArgumentError: ``index`` is not an integer.
            IndexError: There is no such row.
        """
        return self._samples[self._pieces_of(index)].tolist()

    def _pieces_of(self, index: int) -> slice:
        if not hasattr(index, "__index__"):
            raise ArgumentError(f"Rows are read by integer, not {index!r}. For a part, use torch.utils.data.Subset.")
        row = range(len(self))[index]
        return slice(self._first_piece[row], self._first_piece[row + 1])


def _additive_mask(positions: np.ndarray) -> np.ndarray:
    """Additive, because transformers' eager attention adds the mask to the scores, so a bool one would hide nothing.

    See ``eager_attention_forward`` in transformers/models/llama/modeling_llama.py.
    """
    length = len(positions)
    mask = np.full((1, length, length), np.finfo(np.float32).min, dtype=np.float32)
    for query, position in enumerate(positions.tolist()):
        mask[0, query, query - position : query + 1] = 0
    return mask


def _scatter(blocks: list[np.ndarray], pieces: Pieces, places: np.ndarray, size: int) -> np.ndarray:
    """Copy each piece from the samples' blocks to its place in a new array of ``size`` values."""
    result = np.zeros(size, dtype=blocks[0].dtype)
    # One memcpy per piece. Indexing by token would be slower, and take eight bytes of index for each.
    target, width = result.view(np.uint8).data, result.itemsize
    edges = np.cumsum([0, *map(len, blocks)])
    first_pieces = np.searchsorted(pieces.starts, edges).tolist()
    for block, edge, (first, last) in zip(blocks, edges, itertools.pairwise(first_pieces), strict=False):
        source = block.view(np.uint8).data
        in_tokens = np.stack([pieces.starts[first:last] - edge, places[first:last], pieces.sizes[first:last]])
        for start, place, count in zip(*(in_tokens * width).tolist(), strict=True):
            target[place : place + count] = source[start : start + count]
    return result
