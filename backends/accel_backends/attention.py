"""One call of ``accel.nn.attention`` as kernels get it, and the dense mask that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


class Documents:
    """The documents of a packed batch. Give ``ends`` or ``ids``; the other is worked out if a kernel asks for it.

    All the layers of a model share one object, so each copy to or from the device is made once.
    """

    def __init__(self, rows: int, device: torch.device, *, ends: list[int] | None = None, ids: Tensor | None = None):
        self._rows, self._device, self._ends, self._ids = rows, device, ends, ids

    @property
    def ends(self) -> list[int]:
        """Where each document ends, over the rows laid end to end. None is empty, and none crosses a row's end."""
        if self._ends is None:
            ids = self.ids.cpu()
            is_last = torch.ones_like(ids, dtype=torch.bool)
            is_last[:, :-1] = ids[:, :-1] != ids[:, 1:]
            self._ends = (is_last.flatten().nonzero()[:, 0] + 1).tolist()
        return self._ends

    @property
    def ids(self) -> Tensor:
        """A ``[batch, sequence]`` tensor on the device, in which the tokens of a document hold one number."""
        if self._ids is None:
            # On the host, since a card that compiles per shape must never see the number of documents.
            lengths = torch.tensor([0, *self.ends], device="cpu").diff()
            self._ids = torch.repeat_interleave(lengths).int().view(self._rows, -1).to(self._device)
        return self._ids

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """0 and then ``ends``, as int32 on the device."""
        return torch.tensor([0, *self.ends], dtype=torch.int32, device="cpu").to(self._device, non_blocking=True)

    @cached_property
    def longest(self) -> int:
        return max(stop - start for start, stop in pairwise([0, *self.ends]))


@dataclass  # Not a NamedTuple, whose properties and _replace() torch 2.6 cannot compile.
class Attention:
    """A query sees the keys that ``causal``, ``window``, ``mask`` and ``documents`` all allow.

    With any of those but ``mask``, there are as many keys as queries.
    """

    query: Tensor  #: ``[batch, heads, sequence, size]``, like the key and the value, and of their dtype.
    key: Tensor
    value: Tensor
    causal: bool
    window: int | None  #: If given, it is shorter than the sequence and ``causal`` is True.
    mask: Tensor | None  #: 4-D bools, with True to attend. Any axis may have size 1.
    documents: Documents | None
    dropout: float
    scale: float

    def replace(self, **changes: Any) -> Attention:
        """A copy with other values in some fields. Never change a call itself."""
        return Attention(**{**{name: getattr(self, name) for name in _FIELDS}, **changes})

    @property
    def groups(self) -> int:
        """How many query heads share each key head."""
        return self.query.shape[1] // self.key.shape[1]

    def visible(self, queries: slice, keys: slice) -> Tensor | None:
        """That part of the dense mask, with True to attend, or None if nothing is hidden. Axes may have size 1."""
        parts = []
        if self.causal:
            positions = torch.arange(self.query.shape[2], dtype=torch.int32, device=self.query.device)
            own, other = positions[None, None, queries, None], positions[None, None, None, keys]
            parts.append(other <= own)
            if self.window is not None:
                parts.append(other > own - self.window)
        if self.documents is not None:
            ids = self.documents.ids
            parts.append(ids[:, None, queries, None] == ids[:, None, None, keys])
        if self.mask is not None:
            parts.append(crop(self.mask, slice(None), queries, keys))
        visible = parts[0] if parts else None
        for part in parts[1:]:
            visible = visible & part  # type: ignore[operator]
        return visible


_FIELDS = tuple(Attention.__annotations__)


def crop(mask: Tensor, rows: slice, queries: slice, keys: slice) -> Tensor:
    """Slice a 4-D mask, except along the axes on which it is broadcast."""
    whole = slice(None)
    wanted = (rows, whole, queries, keys)
    return mask[tuple([whole if size == 1 else part for size, part in zip(mask.shape, wanted, strict=True)])]


def repeat_heads(tensor: Tensor, groups: int) -> Tensor:
    """Give each query head its own copy of its key or value head."""
    return tensor if groups == 1 else tensor[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2)
