"""Joining samples in the order in which they come."""

from __future__ import annotations

import random
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from accel.data.rows import OVERFLOW_POLICIES, PackedRows, Pieces, check_row_options, cut_to_fit, make_row
from accel.data.samples import count_samples, is_batch_of_map, read_samples
from accel.errors import AccelWarning, ArgumentError, require_choice, require_int
from accel.launch import ranks


class Concatenator:
    """For ``dataset.map(Concatenator(2048), batched=True)``: whole samples, in order, up to ``chunk_size`` a row.

    The samples within a row are shuffled, unless ``seed`` is None. Rows are padded only if ``pad_token_id`` is given.
    Nothing is carried from one batch to the next, so no token is left behind at the end, or in another process.
    """

    def __init__(
        self, chunk_size: int = 2048, *, seed: int | None = 0, overflow: str = "error", pad_token_id: int | None = None
    ) -> None:
        require_choice("overflow", overflow, OVERFLOW_POLICIES)
        self._chunk_size = require_int("chunk_size", chunk_size, 1)
        self._seed = None if seed is None else require_int("seed", seed)
        self._overflow = overflow
        self._pad_token_id = None if pad_token_id is None else require_int("pad_token_id", pad_token_id)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[Any]]:
        under_map = is_batch_of_map(batch)
        if not under_map and (not isinstance(batch, Mapping) or any(map(np.isscalar, batch.get("input_ids", ())[:1]))):
            raise ArgumentError("Concatenator takes a dict of columns of token lists. Call map() with batched=True.")
        samples = read_samples(batch)
        pieces = cut_to_fit(samples.lengths, self._chunk_size, self._overflow, "Sample {} of this batch")
        if dropped := samples.lengths.sum() - pieces.sizes.sum():
            # map() may run in other processes, where a count kept on this object would never be seen.
            message = f"Concatenator dropped {dropped} of this batch's {samples.lengths.sum()} tokens by truncation."
            warnings.warn_explicit(message, AccelWarning, __file__, 0)  # With no registry, so equal losses all show.
        fields = {name: np.concatenate(blocks) for name, blocks in samples.fields.items() if blocks}
        result: dict[str, list[Any]] = {name: [] for name in (*samples.fields, "labels", "position_ids")}
        for spans in self._rows(pieces):
            if self._seed is not None:  # Seeded by content too, or rows of equally many samples would shuffle alike.
                content = fields["input_ids"][spans[0].start : spans[-1].stop].astype("<i8").tobytes()
                random.Random(self._seed << 32 | zlib.crc32(content)).shuffle(spans)
            joined = {name: np.concatenate([values[span] for span in spans]) for name, values in fields.items()}
            sizes = np.array([span.stop - span.start for span in spans])
            length = int(sizes.sum()) if self._pad_token_id is None else self._chunk_size
            for name, values in make_row(joined, sizes, length, self._pad_token_id or 0).items():
                result[name].append(values if under_map else values.tolist())  # Arrow takes arrays far faster.
        if under_map:
            # map() keeps the columns that stay in its batch, and they describe samples, not rows.
            for name in set(batch) - set(result):
                del batch[name]  # type: ignore[attr-defined]
        return result

    def _rows(self, pieces: Pieces) -> Iterator[list[slice]]:
        spans: list[slice] = []
        used = 0
        for start, size in zip(pieces.starts.tolist(), pieces.sizes.tolist(), strict=True):
            if used + size > self._chunk_size:
                yield spans
                spans, used = [], 0
            spans.append(slice(start, start + size))
            used += size
        if spans:
            yield spans


class ConcatDataset(PackedRows):
    """The samples' tokens end to end, cut into rows of ``chunk_size`` like those of ``pack``.

    A last, partial row is filled up (``tail="pad"``), left out and counted in ``report`` (``"drop"``), or an
    ``"error"``. A sample that is cut goes on in the next row as a new document.
    """

    def __init__(
        self,
        samples: Any,
        chunk_size: int = 2048,
        *,
        tail: str = "pad",
        pad_token_id: int = 0,
        dense_mask: bool = True,
        progress: bool = True,
    ) -> None:
        chunk_size = check_row_options("chunk_size", chunk_size, pad_token_id, dense_mask)
        require_choice("tail", tail, ("pad", "drop", "error"))
        hidden = not (progress and ranks.is_rank_0())
        with tqdm(total=count_samples(samples), desc="Concatenating", unit=" samples", disable=hidden) as bar:
            read = read_samples(samples, bar.update)
        total, ends = int(read.lengths.sum()), np.cumsum(read.lengths)
        if tail == "error" and total % chunk_size:
            raise ArgumentError(
                f"{total} tokens leave {total % chunk_size} over in rows of {chunk_size}. Pass tail='pad' or 'drop'."
            )
        if tail == "drop" and 0 < total < chunk_size:
            raise ArgumentError(f"{total} tokens do not fill one row of {chunk_size}. Pass tail='pad', or more data.")
        kept = total - total % chunk_size if tail == "drop" else total
        # Both runs are sorted, so a stable sort only merges them.
        cuts = np.sort(np.concatenate([np.arange(0, kept, chunk_size), ends[ends < kept], [kept]]), kind="stable")
        sizes = np.diff(cuts)
        starts = cuts[:-1][sizes > 0]
        pieces = Pieces(np.searchsorted(ends, starts, side="right"), starts, sizes[sizes > 0])
        super().__init__(read, pieces, starts, chunk_size, pad_token_id, dense_mask)
