"""Small functions that language-model code shares."""

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.device.runtime import full_precision
from accel.errors import ArgumentError, require_int, require_number


def openai_gelu(x: Tensor) -> Tensor:
    """GELU by its tanh approximation, as in GPT-2.

    Args:
        x: A floating-point tensor of any shape.

    Returns:
        A new tensor of the same shape and dtype.
    """
    return F.gelu(x, approximate="tanh")


def erf_gelu(x: Tensor) -> Tensor:
    """The exact GELU, ``x * Φ(x)``.

    Args:
        x: A floating-point tensor of any shape.

    Returns:
        A new tensor of the same shape and dtype.
    """
    return F.gelu(x)


def attention_mask_func(scores: Tensor, mask: Tensor) -> Tensor:
    """Apply a mask to attention scores, in place.

    Hidden scores get the dtype's lowest finite value, so a fully hidden row gives no NaN in a softmax.

    Args:
        scores: A ``[..., queries, keys]`` tensor.
        mask: Bools in which True means hidden, or floats to add. It must broadcast to ``scores``, once its last two
            axes have been cropped to theirs.

    Returns:
        ``scores`` itself.

    Raises:
        ArgumentError: The mask holds integers or does not cover the scores. Or it is square while there are fewer or
            more queries than keys, so that it is unclear which rows to crop to.
    """
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise ArgumentError(f"A {mask.dtype} mask could mean either way. Pass a bool one, with True for hidden.")
    mask = torch.atleast_2d(mask)
    queries, keys = scores.shape[-2:]
    rows, columns = mask.shape[-2:]
    if rows == columns and rows > queries and queries != keys:
        raise ArgumentError(
            f"There are {queries} queries for {keys} keys, so it is unclear which of the mask's rows apply. "
            f"Slice them yourself; with a key-value cache they are mask[..., {keys - queries}:{keys}, :]."
        )
    mask = mask[..., :queries, :keys]
    trailing_sizes = zip(reversed(mask.shape), reversed(scores.shape), strict=False)
    if mask.dim() > scores.dim() or any(size not in (1, needed) for size, needed in trailing_sizes):
        raise ArgumentError(f"A mask of shape {list(mask.shape)} does not cover scores of shape {list(scores.shape)}.")
    lowest = torch.finfo(scores.dtype).min
    return scores.masked_fill_(mask, lowest) if mask.dtype is torch.bool else scores.add_(mask).clamp_(min=lowest)


def one_hot(indices: Tensor, num_classes: int, *, multi_hot: bool = False) -> Tensor:
    """One-hot or multi-hot encoding that reads nothing back from the device.

    Args:
        indices: Integer class indices. They must be below ``num_classes``, which is not checked on the host.
        num_classes: The size of the result's last axis.
        multi_hot: Take the last axis of ``indices`` for top-k choices, and set all k classes.

    Returns:
        A bool tensor of shape ``[*indices.shape, num_classes]``. With ``multi_hot``, the axis of classes takes the
        place of the last one.

    Raises:
        ArgumentError: ``indices`` does not hold integers, or ``num_classes`` is below 1.
    """
    if indices.is_floating_point() or indices.dtype is torch.bool or (multi_hot and indices.dim() == 0):
        raise ArgumentError(
            f"Expected a tensor of class indices, but got {indices.dtype} of shape {list(indices.shape)}."
        )
    num_classes = require_int("num_classes", num_classes, 1)
    chosen = (indices if multi_hot else indices[..., None]).long()
    result = chosen.new_zeros((*chosen.shape[:-1], num_classes), dtype=torch.bool)
    return result.scatter_(-1, chosen, True)  # Unlike F.one_hot, this reads nothing back to check the range.


def sharpen(logits: Tensor, temperature: float, dim: int = -1) -> Tensor:
    """The softmax at a temperature. It is computed in at least fp32, since a low temperature overflows fp16.

    Args:
        logits: The scores.
        temperature: What to divide them by. Below 1 sharpens the distribution, and above 1 flattens it.
        dim: The axis that sums to 1.

    Returns:
        Probabilities in the dtype of ``logits``, or in float32 if those are integers.

    Raises:
        ArgumentError: ``temperature`` is not a finite number above 0.
    """
    if require_number("temperature", temperature) == 0:
        raise ArgumentError("temperature must be above 0. For the limit, use one_hot(logits.argmax(-1), classes).")
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    with full_precision(wide):
        probabilities = (wide / temperature).softmax(dim)
        return probabilities.to(logits.dtype) if logits.is_floating_point() else probabilities
