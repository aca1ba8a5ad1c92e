"""The tensors that DeepSpeed keeps where neither a module nor a torch optimizer shows them, for counting memory."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from accel.sharding import masters

# An attribute that a release lacks only leaves its memory counted among the buffers.
_ROLES = {
    "grad_partitions_flat_buffer": "gradients",
    "averaged_gradients": "gradients",
    "fp32_groups_gradients_flat": "gradients",
    "fp32_partitioned_groups_flat": "optimizer_state",
    "single_partition_of_fp32_groups": "optimizer_state",
}


def hidden_tensors(parameters: list[Tensor], *, with_optimizers: bool) -> Iterator[tuple[str, Any]]:
    """Each with its role. Finding the optimizers is slow while they are being built."""
    for parameter in parameters:
        for name in ("ds_tensor", "ds_secondary_tensor"):
            yield "weights", getattr(parameter, name, None)
    for optimizer in masters.optimizers.find() if with_optimizers else ():
        for name, role in _ROLES.items():
            yield from ((role, tensor) for tensor in tree_leaves(getattr(optimizer, name, None)))
