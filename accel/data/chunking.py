"""Joining samples in the order in which they come."""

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
    """Joins whole samples in their order, for ``dataset.map(Concatenator(2048), batched=True)``.

    Nothing is carried from one batch to the next, so no token is left behind at the end, or in another process.

    Args:
        chunk_size: The most tokens in a row.
        seed: Seeds the shuffle of the samples within each row. None keeps their order.
        overflow: What to do with a sample that is longer than a row: ``"error"``, ``"split"`` or ``"truncate"``.
        pad_token_id: Pad each row to ``chunk_size`` with this. By default rows differ in length.

    Raises:
        ArgumentError: An option is invalid.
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
        """Join one batch of samples into rows. An ``AccelWarning`` counts any tokens that truncation drops.

        Args:
            batch: Columns with one entry per sample, ``input_ids`` among them.

        Returns:
            Columns with one entry per row: ``input_ids``, ``labels``, ``position_ids`` and any other per-token field.

        Raises:
            ArgumentError: ``map`` was not given ``batched=True``, or a sample is malformed or too long.
        """
        under_map = is_batch_of_map(batch)
        is_columns = under_map or isinstance(batch, Mapping)
        first_ids = batch.get("input_ids", ())[:1] if is_columns and not under_map else ()
        if not is_columns or any(map(np.isscalar, first_ids)):  # A number in place of a list means one sample.
            raise ArgumentError("Concatenator takes a dict of columns of token lists. Call map() with batched=True.")
        samples = read_samples(batch)
        pieces = cut_to_fit(samples.lengths, self._chunk_size, self._overflow, "Sample {} of this batch")
        if dropped := samples.lengths.sum() - pieces.sizes.sum():
            # map() may run in other processes, where a count kept on this object would never be seen.
            message = f"Concatenator dropped {dropped} of this batch's {samples.lengths.sum()} tokens by truncation."
            warnings.warn_explicit(message, AccelWarning, __file__, 0)  # warn() would hide a repeated message.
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
        """For each row, the spans of its pieces among the batch's tokens."""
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
    """Lays the samples' tokens end to end, and cuts them into rows like those of ``pack``, the same on every rank.

    A sample that is cut goes on in the next row as a new document.

    Args:
        samples: Token lists, arrays or tensors; dicts with ``input_ids``; a dict of columns; or a ``datasets.Dataset``.
            Other fields with one number per token, such as ``labels``, are packed along. Tokens whose
            ``attention_mask`` is 0 are removed.
        chunk_size: The number of tokens in a row.
        tail: What to do with a last, partial row: ``"pad"`` it, ``"drop"`` it, or raise an ``"error"``.
        pad_token_id: What fills the end of a row.
        dense_mask: False gives rows no ``attention_mask``. The model must then tell documents by their positions.
        progress: Show a progress bar on rank 0.

    Raises:
        ArgumentError: A sample is malformed, an option is invalid, or the tokens do not fill the rows as ``tail``
            demands.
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
        total = int(read.lengths.sum())
        if tail == "error" and total % chunk_size:
            raise ArgumentError(
                f"{total} tokens leave {total % chunk_size} over in rows of {chunk_size}. Pass tail='pad' or 'drop'."
            )
        if tail == "drop" and 0 < total < chunk_size:
            raise ArgumentError(f"{total} tokens do not fill one row of {chunk_size}. Pass tail='pad', or more data.")
        kept = total - total % chunk_size if tail == "drop" else total
        # Cut wherever a row starts or a sample ends. Both lists are sorted, so a stable sort only merges them.
        ends = np.cumsum(read.lengths)
        cuts = np.sort(np.concatenate([np.arange(0, kept, chunk_size), ends[ends < kept], [kept]]), kind="stable")
        sizes = np.diff(cuts)
        starts = cuts[:-1][sizes > 0]
        pieces = Pieces(np.searchsorted(ends, starts, side="right"), starts, sizes[sizes > 0])
        super().__init__(read, pieces, starts, chunk_size, pad_token_id, dense_mask)
