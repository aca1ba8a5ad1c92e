"""Small functions that language-model code shares."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.device.runtime import full_precision
from accel.errors import ArgumentError, require_int, require_number


def openai_gelu(x: Tensor) -> Tensor:
    """GELU by its tanh approximation, as in GPT-2."""
    return F.gelu(x, approximate="tanh")


def erf_gelu(x: Tensor) -> Tensor:
    """The exact GELU."""
    return F.gelu(x)


def attention_mask_func(scores: Tensor, mask: Tensor) -> Tensor:
    """Apply a bool mask (True is hidden) or an additive one to ``scores`` in place, and return them.

    A larger mask is cropped to the scores. Hidden scores stay finite, so a fully hidden row gives no NaN in a softmax.
    """
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise ArgumentError(f"A {mask.dtype} mask could mean either way. Pass a bool one, with True for hidden.")
    mask = torch.atleast_2d(mask)
    (queries, keys), (rows, columns) = scores.shape[-2:], mask.shape[-2:]
    if rows == columns > queries != keys:
        raise ArgumentError(
            f"There are {queries} queries for {keys} keys, so it is unclear which of the mask's rows apply. "
            f"Slice them yourself; with a key-value cache they are mask[..., {keys - queries}:{keys}, :]."
        )
    mask = mask[..., :queries, :keys]
    if mask.dim() > scores.dim() or any(
        m not in (1, s) for m, s in zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    ):
        raise ArgumentError(f"A mask of shape {list(mask.shape)} does not cover scores of shape {list(scores.shape)}.")
    lowest = torch.finfo(scores.dtype).min
    return scores.masked_fill_(mask, lowest) if mask.dtype is torch.bool else scores.add_(mask).clamp_(min=lowest)


def one_hot(indices: Tensor, num_classes: int, *, multi_hot: bool = False) -> Tensor:
    """A bool tensor with a new last axis of classes. With ``multi_hot``, that axis replaces one of top-k indices."""
    if indices.is_floating_point() or indices.dtype is torch.bool or (multi_hot and indices.dim() == 0):
        raise ArgumentError(
            f"Expected a tensor of class indices, but got {indices.dtype} of shape {list(indices.shape)}."
        )
    chosen = (indices if multi_hot else indices[..., None]).long()
    result = chosen.new_zeros((*chosen.shape[:-1], require_int("num_classes", num_classes, 1)), dtype=torch.bool)
    return result.scatter_(-1, chosen, True)  # Unlike F.one_hot, this reads nothing back to check the range.


def sharpen(logits: Tensor, temperature: float, dim: int = -1) -> Tensor:
    """The softmax at a temperature. It is computed in fp32, since a low temperature overflows fp16."""
    if require_number("temperature", temperature) == 0:
        raise ArgumentError("temperature must be above 0. For the limit, use one_hot(logits.argmax(-1), classes).")
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    with full_precision(wide):
        return (wide / temperature).softmax(dim).to(logits.dtype if logits.is_floating_point() else wide.dtype)
