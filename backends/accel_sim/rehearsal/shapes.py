"""The results of an op that is not computed: shapes from torch's meta kernel, and plausible values for small ones.

Its tensors are on the host. In what it returns, a meta tensor stands for one with no values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from accel_sim.rehearsal import checks, native, record

_MOST_BYTES_TO_COMPUTE = 2**28  # For a call that the meta kernel does not take.
_library = torch.library.Library("_", "IMPL")

Arguments = dict[str, Any]


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _filled(like: Tensor, value: Any) -> Tensor:
    """``value`` is a number, or a tensor that broadcasts."""
    if native.is_large(like):
        return _meta(like)
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    return made.copy_(value) if isinstance(value, Tensor) else made.fill_(value)


def _ordinary(like: Tensor) -> Tensor:
    """1 is a loss, a norm or a divisor that upsets nothing, and 0 is always a valid index."""
    return _filled(like, like.is_floating_point() or like.is_complex())


# Ops that read values to know their results' shapes. An invented mask with no values selects everything.


def _selected(mask: Tensor) -> int:
    return mask.numel() if native.is_hollow(mask) else int(mask.count_nonzero())


def _as_positions(indices: list[Tensor | None]) -> list[Tensor | None]:
    positions: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            positions += [torch.empty(_selected(index), dtype=torch.int64, device="meta")] * index.dim()
        else:
            positions.append(index)
    return positions


def _nonzero(self: Tensor) -> Tensor:
    return _ordinary(torch.empty(self.dim(), self.numel(), dtype=torch.int64, device="meta").T)


def _masked_select(self: Tensor, mask: Tensor) -> Tensor:
    repeats = torch.broadcast_shapes(self.shape, mask.shape).numel() // max(mask.numel(), 1)
    return _ordinary(torch.empty(_selected(mask) * repeats, dtype=self.dtype, device="meta"))


def _histc(self: Tensor, bins: int = 100, **limits: Any) -> Tensor:
    share, rest = divmod(self.numel(), bins)
    return (share + (torch.arange(bins, device="cpu") < rest)).to(self.dtype)


_BY_HAND: dict[str, Callable[..., Any]] = {
    "aten::nonzero": _nonzero,
    "aten::masked_select": _masked_select,
    "aten::histc": _histc,
    "aten::equal": lambda self, other: self.shape == other.shape,
    "aten::_assert_async": lambda **arguments: None,
    "aten::_assert_async.msg": lambda **arguments: None,
}


# Invented values for small results.


def _in_turn(scores: Tensor, like: Tensor, dim: int | None) -> Tensor:
    """Each row chooses the next few, so that tokens are spread evenly over experts."""
    if native.is_large(like) or dim is None or not scores.dim():
        return _ordinary(like)
    rows = like.movedim(dim, -1) if like.dim() == scores.dim() else like
    choices = torch.arange(like.numel(), device="cpu").remainder_(max(scores.shape[dim], 1)).view(rows.shape)
    return _filled(like, choices.movedim(-1, dim) if like.dim() == scores.dim() else choices)


_CHOOSING = ("topk", "sort", "argmax", "argmin", "max", "min")


def _invented(op: Any, arguments: Arguments, like: Tensor, sample: Tensor | None) -> Tensor:
    name = op.overloadpacket.__name__
    if name in _CHOOSING and like.dtype is torch.int64:
        return _in_turn(arguments["self"], like, arguments.get("dim", -1 if name in ("topk", "sort") else None))
    if like.dtype is torch.bool and name == "all":
        return _filled(like, True)
    if like.dtype is torch.bool and sample is not None:  # So x is finite, positive, and neither tiny nor huge.
        return _filled(like, bool(sample))
    return _ordinary(like)


# They choose, or would reject invented values.
_NEVER_COMPUTED = """topk argmax multinomial bernoulli poisson binary_cross_entropy binary_cross_entropy_backward
    _assert_async linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex _linalg_solve_ex"""


def _on_meta(op: Any, arguments: Arguments, written: list[str]) -> Any:
    sample = checks.run_in_miniature(op, arguments)
    given = dict(arguments)
    for name, value in arguments.items():
        if name == "indices" and isinstance(value, list):
            given[name] = _as_positions(value)
        elif name in ("generator", "device") and value is not None:
            given[name] = None if name == "generator" else torch.device("meta")
    stand_ins = tree_map_only(Tensor, _meta, given)
    results = op(**stand_ins)
    originals = {}
    for name in written:
        for stand_in, tensor in zip(_tensors(stand_ins[name]), _tensors(arguments[name]), strict=True):
            originals[id(stand_in)] = tensor
            if stand_in.shape != tensor.shape:
                tensor.resize_(stand_in.shape)
            if _is_output(op, name) and not native.is_large(tensor):
                tensor.copy_(_invented(op, arguments, stand_in, sample))

    def result(like: Tensor) -> Tensor:
        return originals[id(like)] if id(like) in originals else _invented(op, arguments, like, sample)

    return tree_map_only(Tensor, result, results)


def _is_output(op: Any, name: str) -> bool:
    return any(formal.name == name and formal.is_out for formal in op._schema.arguments)


def _computed(op: Any, arguments: Arguments, error: Exception) -> Any:
    """The CPU's kernel has the last word, on whatever the tensors hold."""
    if sum(tensor.nbytes for tensor in _tensors(arguments)) <= _MOST_BYTES_TO_COMPUTE:
        return op(**arguments)
    if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
        record.on_refusal(f"torch cannot give the shapes of {op.name()} without its values, which are too many.")
    raise error


@torch._dynamo.disable
def _describe(op: Any, *positional: Any, **keywords: Any) -> Any:
    formals = op._schema.arguments
    arguments = dict(zip((formal.name for formal in formals), positional, strict=False), **keywords)
    written = [
        formal.name
        for formal in formals
        if formal.name in arguments and formal.alias_info is not None and formal.alias_info.is_write
    ]
    with torch._C.DisableTorchFunction():
        has_indices = checks.check_indices(op, arguments)
        has_mask = "mask" in arguments or isinstance(arguments.get("indices"), list)
        has_small_output = any(
            _is_output(op, name) and not native.is_large(tensor)
            for name in written
            for tensor in _tensors(arguments[name])
        )
        shapes_before = [tensor.shape for tensor in _tensors(arguments)]
        is_repeatable = not (has_indices or has_small_output or (has_mask and "masked_fill" not in op.name()))
        try:
            by_hand = _BY_HAND.get(op.name())
            results = by_hand(**arguments) if by_hand else _on_meta(op, arguments, written)
        except checks.Rejected as rejected:
            raise RuntimeError(*rejected.args) from None
        except Exception as error:
            results, is_repeatable = _computed(op, arguments, error), False
        native.answer(is_repeatable and shapes_before == [tensor.shape for tensor in _tensors(arguments)])
    return results


def install() -> None:
    _library.fallback(_describe, "TESTING_ONLY_GenericMode")
    for name in _NEVER_COMPUTED.split():
        native.library.sim_never_compute(f"aten::{name}".encode())
    torch.empty(1, device="meta").mul(2)  # What this imports would keep the first op's tensors in a reference cycle.
