"""Parameters that look whole but are one rank's slice, as tensor parallelism makes them without DTensors."""

from collections.abc import Mapping

import torch

from accel.distributed.communicator import Communicator
from accel.errors import ShardingError
from accel.launch import ranks
from accel.sharding.comparison import first_that_differs
from accel.sharding.handle import ParamHandle
from accel.sharding.internals import deepspeed_module, private

_AUTOTP_LAYOUT = "ds_autotp_universal_checkpoint_meta"


def sliced_by(parameter: torch.Tensor) -> str | None:
    """The name of the scheme, if this is surely a slice."""
    if hasattr(parameter, "ds_optim_param") and parameter.dim() == 1:
        return "DeepSpeed's base_weight_sharding" if ranks.world_size() > 1 else None
    layout = getattr(parameter, _AUTOTP_LAYOUT, None)
    is_slice = not layout.get("replicated") if layout else getattr(parameter, "ds_is_replaced_module", False)
    return "DeepSpeed's AutoTP" if is_slice and ranks.world_size() > 1 else None


def require_whole(parameter: torch.Tensor, name: str = "This parameter") -> None:
    if scheme := sliced_by(parameter):
        raise ShardingError(
            f"{name} is this rank's slice under {scheme}, a form of tensor parallelism that accel cannot put together. "
            "Do this before deepspeed.initialize(), or export with the engine's save_16bit_model()."
        )


def whole_shape(handle: ParamHandle) -> torch.Size:
    """Newer releases of AutoTP record the shape that a slice was cut from."""
    if shape := getattr(handle.parameter, _AUTOTP_LAYOUT, {}).get("logical_shape"):
        return torch.Size(shape)
    require_whole(handle.parameter)
    return handle.shape


def may_be_slice(parameter: torch.Tensor) -> bool:
    """Megatron marks parallel weights and experts whether or not they are spread, so only their values can tell."""
    return bool(getattr(parameter, "tensor_model_parallel", False)) or getattr(parameter, "allreduce", True) is False


def first_slice(handles: Mapping[str, ParamHandle]) -> str | None:
    """The name of a parameter that may be a slice and does differ between ranks. Collective if any may be one."""
    marked = {name: handle.parameter for name, handle in handles.items() if may_be_slice(handle.parameter)}
    return first_that_differs(marked, Communicator()) if marked else None


def deepspeed_has_slices() -> bool:
    """Whether DeepSpeed runs with tensor or pipeline parallelism in this process."""
    groups = deepspeed_module("utils.groups")
    if groups is None:
        return False
    return private(groups, "mpu") is not None or getattr(groups, "_TENSOR_MODEL_PARALLEL_GROUP", None) is not None
