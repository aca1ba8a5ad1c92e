"""Giving transformers' decoder models accel's fused ops."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from accel.errors import AccelWarning, ArgumentError
from accel.hf import fused_attention, fused_layers
from accel.sharding.wrappers import plain_modules, strip_wrappers

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3")
_HOMES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}
_OPS = {"RMSNorm": "rms_norm", "MLP": "swiglu", "RotaryEmbedding": "float32 angles", "Attention": "rotary"}


class FuseReport(NamedTuple):
    """What ``fuse`` did. Print it for a summary.

    Attributes:
        replaced: For each op, the names of the modules that now use it.
        left: For each op and reason, the names of the modules that were left as they were.
    """

    replaced: dict[str, list[str]]
    left: dict[str, list[str]]

    def __str__(self) -> str:
        sections = (("fused", self.replaced), ("left", self.left))
        return "\n".join(
            f"{verb} {what} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for verb, section in sections
            for what, names in section.items()
        )


def fuse(model: nn.Module) -> FuseReport:
    """Make a Llama, Mistral, Qwen or Gemma model of transformers use ``accel.nn``'s fused ops, in place.

    Its parameters and state dict stay the same, and may be on the meta device or sharded by ZeRO-3. A module is changed
    only if a numerical check shows that it computes what the op does. Call it before FSDP2's ``fully_shard`` and
    ``torch.compile``. Each rank calls it for itself, and none waits for another.

    Args:
        model: The model, or any module that holds it or some of its layers.

    Returns:
        A report with ``replaced`` and ``left``, each a dict of lists of module names. Print it for a summary.

    Raises:
        ArgumentError: ``model`` has no layer of those families.
        MissingExtraError: transformers is not installed.
    """
    layers = list(_layers(model)) if isinstance(model, nn.Module) else []
    if not any(_is_known(module) for _, module, _ in layers):
        raise ArgumentError(
            f"This {type(model).__name__} has no layer from transformers' {', '.join(FAMILIES)}. "
            "In a model of your own, call accel.nn.attention and the other fused ops directly."
        )
    replaced: dict[str, list[str]] = defaultdict(list)
    left: dict[str, list[str]] = defaultdict(list)

    def note(name: str, op: str, obstacle: str | None) -> None:
        (left[f"{op}: {obstacle}"] if obstacle else replaced[op]).append(name)

    # The implementation is a setting of the config, so all the layers that share one must be able to take it.
    attentions = [(name, module) for name, module, role in layers if role == "Attention"]
    obstacles: dict[int, str | None] = {}
    for _, module in attentions:
        config = id(getattr(module, "config", None))
        obstacles[config] = obstacles.get(config) or _attention_obstacle(module)
    for name, module in attentions:
        obstacle = obstacles[id(getattr(module, "config", None))]
        if obstacle is None:
            module.config._attn_implementation = fused_attention.NAME
        note(name, "attention", obstacle)
    if not fused_attention.IS_AVAILABLE and attentions:  # The report may go unread, and this changes results.
        message = (
            "fuse() leaves attention as it is before transformers 4.53, so position_ids do not keep packed documents "
            "apart. Upgrade transformers, or give packed rows their attention_mask."
        )
        warnings.warn(message, AccelWarning, stacklevel=2)
    for name, module, role in layers:
        note(name, _OPS[role], _replace(module, role))
    return FuseReport(dict(replaced), dict(left))


def _layers(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The name, the module and the role of each layer that has a fused op."""
    for prefix, module in plain_modules(strip_wrappers(model)):
        names = [base.__name__ for base in type(module).__mro__]
        if role := next((role for name in names for role in _OPS if name.endswith(role)), None):
            yield prefix.removesuffix("."), module, role


def _is_known(module: nn.Module) -> bool:
    return any(base.__module__ in _HOMES for base in type(module).__mro__)


def _is_fused(module: nn.Module) -> bool:
    return hasattr(module, "_accel_fused")


def _foreign_code(module: nn.Module) -> str | None:
    if not _is_known(module):
        return "it is not of a known family"
    if "forward" in vars(module):
        return "something else has replaced its forward(), as accelerate's device_map and Liger do"
    if type(module).__module__ not in _HOMES and not _is_fused(module):
        return "it is a subclass, as after fully_shard()"
    return None


def _attention_obstacle(module: Any) -> str | None:
    if not _is_known(module):
        return "it is not of a known family"
    if not fused_attention.IS_AVAILABLE:
        return "it needs transformers 4.53 or later"
    if getattr(module, "attn_logit_softcapping", None) is not None:
        return "it soft-caps the scores"
    if not module.is_causal:
        return "it is not causal"
    if module.config.output_attentions:
        return "the config asks for the attention weights"
    if not fused_layers.attends_plainly(module):
        return "it does not compute plain softmax attention through transformers' attention interface"
    return None


def _replace(module: Any, role: str) -> str | None:
    """Change the module's class, or say why not."""
    if (obstacle := _foreign_code(module)) or _is_fused(module):
        return obstacle
    kind: str | None
    if role == "RMSNorm":
        kind, obstacle = fused_layers.norm_kind(module), "it scales by neither weight nor 1 + weight"
    elif role == "MLP":
        kind, obstacle = fused_layers.mlp_kind(module), "it does not compute silu(gate) * up"
    elif role == "Attention":
        kind, obstacle = fused_layers.rotation_kind(module), "it does not rotate the two halves of each head"
    else:
        kind = "angles"  # Its own code still runs, so there is nothing to check.
    if kind is None:
        return obstacle
    module.__class__ = fused_layers.fused_class(module.__class__, kind)
    return None
