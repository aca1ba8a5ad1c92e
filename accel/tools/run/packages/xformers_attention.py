"""xformers' ``memory_efficient_attention``, and the biases that training code gives it."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel.device.binding import get_device
from accel.errors import ArgumentError, require_int
from accel.nn.routing import describe
from accel.tools.run import journal
from accel.tools.run.packages.attend import Options, attend, attend_packed

Blocks = TypeVar("Blocks", bound="BlockDiagonalMask")


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """``op`` only chooses among CUDA's kernels, so it is passed over."""
    journal.record("xformers' memory_efficient_attention -> accel.nn.attention")
    if not (3 <= query.dim() == key.dim() == value.dim() <= 5):
        raise ArgumentError(
            "query, key and value must all be [batch, sequence, heads, size], or all lack the heads, or all have "
            f"groups before them. But they are {describe(query)}, {describe(key)} and {describe(value)}."
        )
    q, k, v = (each[:, :, None] if each.dim() == 3 else each.flatten(2, -2) for each in (query, key, value))
    options = _options_of(attn_bias).replace(dropout=float(p), scale=None if scale is None else float(scale))
    if options.bias is not None:
        shape = (len(q), *query.shape[2:-1], q.shape[1], k.shape[1])
        if options.bias.shape != shape or not options.bias.is_floating_point():
            raise ArgumentError(f"attn_bias must be floats of shape {list(shape)}, but is {describe(options.bias)}.")
        options = options.replace(bias=options.bias.reshape(len(q), -1, *shape[-2:]))
    if isinstance(attn_bias, BlockDiagonalMask):
        q_offsets, k_offsets = attn_bias.q_seqinfo.seqstart_py, attn_bias.k_seqinfo.seqstart_py
        if (len(q), q.shape[1], k.shape[1]) != (1, q_offsets[-1], k_offsets[-1]):
            raise ArgumentError(
                f"This attn_bias is for one row of {q_offsets[-1]} queries and {k_offsets[-1]} keys, "
                f"but query is {describe(query)} and key is {describe(key)}."
            )
        run = _packed_outside_graph if torch.compiler.is_compiling() else attend_packed
        output = run(q, k, v, q_offsets, k_offsets, options).output
    else:
        output = attend(q, k, v, options).output
    return output.reshape(*query.shape[:-1], value.shape[-1]).to(output_dtype or output.dtype)


_packed_outside_graph = torch._disable_dynamo(attend_packed)


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def _options_of(bias: Any) -> Options:
    if bias is None or isinstance(bias, Tensor):
        return Options(bias=bias)
    if not isinstance(bias, AttentionBias) or type(bias).__module__ != __name__ or type(bias) is AttentionBias:
        journal.refuse(f"An attn_bias of type {type(bias).__name__}", "Pass the bias as a tensor.")
    return bias._options


def _causal(window: int | None = None, *, from_end: bool) -> Options:
    return Options(None if window is None else require_int("window_size", window, 1) - 1, 0, from_end)


class AttentionBias:
    _options = Options()

    def to(self, device: Any) -> "AttentionBias":
        moved = copy.copy(self)
        if self._options.bias is not None:
            moved._options = self._options.replace(bias=self._options.bias.to(device))
        return moved

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        left, right, from_end = self._options.left, self._options.right, self._options.from_end
        dense = torch.full(tuple(shape[-2:]), -math.inf, device="cpu")
        for queries, keys in self._blocks(*shape[-2:]):
            block = dense[slice(*queries), slice(*keys)]
            shift = block.shape[1] - block.shape[0] if from_end else 0
            visible = torch.ones_like(block, dtype=torch.bool)
            visible = visible if right is None else visible.tril(shift + right)
            block.masked_fill_(visible if left is None else visible.triu(shift - left), 0)
        dense = dense.to(device, dtype).expand(*shape)
        return dense.contiguous() if self._options.bias is None else dense + self._options.bias

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        return [((0, queries), (0, keys))]


class LowerTriangularMask(AttentionBias):
    _options = _causal(from_end=False)

    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._options = self._options.replace(bias=bias)


class LowerTriangularFromBottomRightMask(AttentionBias):
    _options = _causal(from_end=True)

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        self._options = _causal(_window_size, from_end=True)


class LocalAttentionFromBottomRightMask(AttentionBias):
    def __init__(self, window_left: int, window_right: int) -> None:
        self.window_left, self.window_right = window_left, window_right
        self._options = Options(require_int("window_left", window_left), require_int("window_right", window_right))


class _SeqLenInfo:
    def __init__(self, lengths: Iterable[int]) -> None:
        lengths = [int(length) for length in lengths]
        self.seqstart_py = [0, *accumulate(lengths)]
        self.min_seqlen, self.max_seqlen = min(lengths, default=-1), max(lengths, default=-1)

    @property
    def seqstart(self) -> Tensor:
        return torch.tensor(self.seqstart_py, dtype=torch.int32, device=get_device())

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        offsets = [self.seqstart_py[sequences] for sequences in (0, *accumulate(sizes))]
        pieces = torch.split(x, [stop - start for start, stop in pairwise(offsets)], 1)
        return [piece.reshape(size, -1, *x.shape[2:]) for size, piece in zip(sizes, pieces, strict=True)]


class BlockDiagonalMask(AttentionBias):
    def __init__(self, q_seqinfo: _SeqLenInfo, k_seqinfo: _SeqLenInfo, _batch_sizes: Sequence[int] | None = None):
        self.q_seqinfo, self.k_seqinfo, self._batch_sizes = q_seqinfo, k_seqinfo, _batch_sizes

    @classmethod
    def from_seqlens(
        cls: type[Blocks], q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Blocks:
        return cls(_SeqLenInfo(q_seqlen), _SeqLenInfo(q_seqlen if kv_seqlen is None else kv_seqlen))

    @classmethod
    def from_tensor_list(cls: type[Blocks], tensors: Sequence[Tensor]) -> tuple[Blocks, Tensor]:
        sequences = _sequences_of(tensors)
        return cls(sequences, sequences, [len(tensor) for tensor in tensors]), _end_to_end(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[Blocks],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Blocks, Tensor, Tensor, Tensor | None]:
        bias = cls(_sequences_of(tensors_q), _sequences_of(tensors_k), [len(tensor) for tensor in tensors_q])
        values = None if tensors_v is None else _end_to_end(tensors_v)
        return bias, _end_to_end(tensors_q), _end_to_end(tensors_k), values

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> "BlockDiagonalMask":
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)

    def _as(self, kind: type[Blocks], *window: int) -> Blocks:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window)

    def _blocks(self, queries: int, keys: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        own = [self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]]
        if [queries, keys] != own:
            raise ArgumentError(
                f"shape must end in {own}, this bias's queries and keys, but ends in {[queries, keys]}."
            )
        return zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _options = _causal(from_end=False)


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _options = _causal(from_end=True)


class _Windowed(BlockDiagonalMask):
    def __init__(self, q_seqinfo: _SeqLenInfo, k_seqinfo: _SeqLenInfo, _batch_sizes: Any = None, _window_size: int = 0):
        super().__init__(q_seqinfo, k_seqinfo, _batch_sizes)
        self._options = _causal(_window_size, from_end=self._options.from_end)


class BlockDiagonalCausalLocalAttentionMask(_Windowed, BlockDiagonalCausalMask):
    pass


class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_Windowed, BlockDiagonalCausalFromBottomRightMask):
    pass


def _sequences_of(tensors: Sequence[Tensor]) -> _SeqLenInfo:
    return _SeqLenInfo(tensor.shape[1] for tensor in tensors for _ in range(len(tensor)))


def _end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]
