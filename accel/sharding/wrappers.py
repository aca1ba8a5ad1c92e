"""Seeing through the modules that libraries wrap around a model, without importing the libraries."""

from collections.abc import Iterator

import torch
from torch import nn

from accel.errors import ArgumentError

# By class name, so that a user's own child called "module" is not mistaken for a wrapper's.
# These leave no trace in a name, however deep in a model they are.
_TRANSPARENT = {
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_original_module",  # Lightning's.
}
_INNER = {
    **_TRANSPARENT,
    "DistributedDataParallel": "module",  # torch's, apex's and Megatron's.
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "InferenceEngine": "module",
    "FullyShardedDataParallel": "module",
    "Float16Module": "module",
    "FP16_Module": "module",
}
_PEFT = {"PeftModel": "base_model", "PeftMixedModel": "base_model", "BaseTuner": "model"}


def _peel(model: nn.Module, wrappers: dict[str, str]) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"Expected a torch.nn.Module, but got a {type(model).__name__}. Pass the model itself.")
    for kind in type(model).__mro__:
        inner = getattr(model, wrappers[kind.__name__], None) if kind.__name__ in wrappers else None
        if isinstance(inner, nn.Module):
            return _peel(inner, wrappers)
        if kind.__name__ in _TRANSPARENT:
            raise ArgumentError(
                f"This version of {kind.__name__} has no {wrappers[kind.__name__]}, where accel looks for the model. "
                "Pass the model inside it, or upgrade accel."
            )
    return model


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside any nesting of DDP, DeepSpeed, ``torch.compile``, PEFT, Fabric and Megatron wrappers.

    Any rank may call it alone.

    Args:
        model: The model, wrapped or not.

    Returns:
        The innermost model itself, not a copy.

    Raises:
        ArgumentError: ``model`` is not a module, or a wrapper does not keep the model where accel looks for it.
    """
    return _peel(model, {**_INNER, **_PEFT})


def strip_wrappers(model: nn.Module) -> nn.Module:
    """``unwrap_model``, but stopping at PEFT, whose names its users save and load by."""
    return _peel(model, _INNER)


def plain_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module with its prefix in the state dict of an unwrapped model. Shared ones come once per name."""
    module = _peel(model, _TRANSPARENT)
    yield prefix, module
    for key, child in module._modules.items():
        if child is not None:
            yield from plain_modules(child, f"{prefix}{key}.")


def named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and saved buffers under the names of a plain model's state dict. Tied ones come once per name."""
    for prefix, module in plain_modules(model):
        buffers = {key: item for key, item in module._buffers.items() if key not in module._non_persistent_buffers_set}
        for key, tensor in {**module._parameters, **buffers}.items():
            if tensor is not None:
                yield prefix + key, tensor


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """By their keys in the state dict."""
    return {
        f"{prefix}_extra_state": module
        for prefix, module in plain_modules(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }
