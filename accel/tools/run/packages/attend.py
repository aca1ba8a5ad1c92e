"""The attention that flash-attn and xformers share, on ``[batch, sequence, heads, size]`` tensors."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.device.runtime import full_precision
from accel.errors import ArgumentError
from accel.nn.attend import attention
from accel.nn.routing import describe, widen
from accel_backends.attention import repeat_heads


@dataclass  # Not a NamedTuple, whose properties and _replace() torch 2.6 cannot compile.
class Options:
    """Each query has a key as its own, and sees from ``left`` keys before it to ``right`` after it. None is all."""

    left: int | None = None
    right: int | None = None
    from_end: bool = True  #: The last query's own key is the last. Otherwise the first query's is the first.
    dropout: float = 0.0
    scale: float | None = None
    softcap: float = 0.0
    slopes: Tensor | None = None  #: ALiBi's, as ``[batch or 1, heads]``.
    bias: Tensor | None = None
    wants_lse: bool = False

    def replace(self, **changes: Any) -> "Options":
        return Options(**{**{name: getattr(self, name) for name in _FIELDS}, **changes})

    @property
    def needs_scores(self) -> bool:
        return self.softcap > 0 or self.slopes is not None or self.bias is not None or self.wants_lse

    @property
    def is_plain(self) -> bool:
        """Whether ``accel.nn.attention`` needs no mask for as many queries as keys."""
        return not self.needs_scores and (self.right == 0 or (self.left is None and self.right is None))


_FIELDS = tuple(Options.__annotations__)


class Result(NamedTuple):
    output: Tensor
    lse: Tensor | None = None  #: The log of each softmax's denominator, as ``[batch, heads, queries]``.


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, offsets: Sequence[int] | None = None) -> Result:
    """``offsets`` are the boundaries of packed sequences, for plain options."""
    _check(q, k, v)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if options.needs_scores:
        with full_precision(q):
            return _from_scores(q, k, v, options)
    is_causal = options.is_plain and options.right == 0 and q.shape[2] == k.shape[2]
    # These packages ignore autocast. But dtypes that agreed on CUDA may differ under this device's op lists.
    with full_precision(q) if q.dtype == k.dtype == v.dtype else contextlib.nullcontext():
        output = attention(
            q,
            k,
            v,
            causal=is_causal,
            window=options.left + 1 if is_causal and options.left is not None else None,
            mask=None if is_causal else _visible(q, k, options),
            cu_seqlens=None if offsets is None else torch.tensor(offsets, device="cpu"),
            dropout=options.dropout,
            scale=options.scale,
        )
    return Result(output.transpose(1, 2).contiguous())  # Callers take view() of it.


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Sequence[int], k_offsets: Sequence[int], options: Options
) -> Result:
    """For a batch of one row, in which sequences lie end to end."""
    _check(q, k, v)
    for offsets, tokens in ((q_offsets, q.shape[1]), (k_offsets, k.shape[1])):
        is_rising = len(offsets) > 1 and offsets[0] == 0 and all(start <= stop for start, stop in pairwise(offsets))
        if not is_rising or offsets[-1] > tokens or len(q_offsets) != len(k_offsets):
            raise ArgumentError(
                "The boundaries must be running totals from 0, of as many sequences of queries as of keys. But they "
                f"are {list(q_offsets)} for {q.shape[1]} queries, and {list(k_offsets)} for {k.shape[1]} keys."
            )
    if options.is_plain and q_offsets == k_offsets and q.shape[1] == k.shape[1]:
        return attend(q, k, v, options, q_offsets)
    results = []
    pieces = zip(_split(q, q_offsets), _split(k, k_offsets), _split(v, k_offsets), strict=True)
    for index, (queries, keys, values) in enumerate(pieces):
        slopes = options.slopes
        if slopes is not None and len(slopes) > 1:
            slopes = slopes[index : index + 1]
        results.append(attend(queries, keys, values, options.replace(slopes=slopes)))
    padding = q.shape[1] - q_offsets[-1]
    output = F.pad(torch.cat([result.output for result in results], 1), (0, 0, 0, 0, 0, padding))
    sums = [result.lse for result in results if result.lse is not None]
    return Result(output, F.pad(torch.cat(sums, 2), (0, padding)) if sums else None)


def _split(x: Tensor, offsets: Sequence[int]) -> Sequence[Tensor]:
    return torch.split(x[:, : offsets[-1]], [stop - start for start, stop in pairwise(offsets)], 1)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    has_heads = q.dim() == k.dim() == v.dim() == 4 and k.shape[:3] == v.shape[:3] and k.shape[2] > 0
    if has_heads and len(q) == len(k) and q.shape[3] == k.shape[3] and q.shape[2] % k.shape[2] == 0:
        return
    raise ArgumentError(
        "As [batch, sequence, heads, size], the queries, keys and values do not fit each other: they are "
        f"{describe(q)}, {describe(k)} and {describe(v)}. The keys' heads must divide the queries'."
    )


def _distances(q: Tensor, k: Tensor, from_end: bool) -> Tensor:
    """How far each key lies after each query's own."""
    own, keys = (torch.arange(each.shape[2], dtype=torch.int32, device=q.device) for each in (q, k))
    return keys - own[:, None] - (k.shape[2] - q.shape[2] if from_end else 0)


def _visible(q: Tensor, k: Tensor, options: Options) -> Tensor | None:
    if options.left is None and (options.right is None or (options.from_end and q.shape[2] == 1)):
        return None
    distances, farthest = _distances(q, k, options.from_end), q.shape[2] + k.shape[2]
    left, right = (farthest if reach is None else min(reach, farthest) for reach in (options.left, options.right))
    return (distances >= -left) & (distances <= right)


def _from_scores(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    """No kernel of ``accel.nn.attention`` changes the scores or shows them, so this holds them all."""
    keys, values = (repeat_heads(widen(each), q.shape[1] // k.shape[1]) for each in (k, v))
    scores = widen(q) @ keys.mT * (q.shape[3] ** -0.5 if options.scale is None else options.scale)
    if options.softcap > 0:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.slopes is not None:
        scores = scores - options.slopes[:, :, None, None] * _distances(q, k, options.from_end).abs()
    if options.bias is not None:
        scores = scores + options.bias
    if (visible := _visible(q, k, options)) is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)  # A row of -inf would give NaN.
    weights = F.dropout(scores.softmax(-1).masked_fill(is_blind, 0), options.dropout)
    lse = scores.detach().logsumexp(-1).masked_fill(is_blind[..., 0], math.inf) if options.wants_lse else None
    return Result((weights @ values).to(q.dtype).transpose(1, 2).contiguous(), lse)
