"""Putting a model that was built on the host under torch's DDP or FSDP2."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.device.binding import get_device
from accel.errors import ArgumentError, DeviceError
from accel.launch import ranks
from accel.sharding.fsdp import is_dtensor
from accel.sharding.internals import private

Blocks = Callable[[nn.Module], bool]


def wrap_in_ddp(model: nn.Module, options: Mapping[str, Any]) -> nn.Module:
    ddp = nn.parallel.DistributedDataParallel(model, **{"gradient_as_bucket_view": True, **options})
    has_sparse_gradients = any(getattr(module, "sparse", False) is True for module in model.modules())
    if not (ddp.find_unused_parameters or ddp.static_graph or has_sparse_gradients):
        _fix_buckets(ddp)
    return ddp


def _fix_buckets(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Run a backward pass that reaches the parameters last to first, and drop its gradients.

    DDP rearranges its buckets after its first backward pass, and with them the order of the sums over ranks. The
    first step after resuming would then round otherwise than in a run that never stopped.
    """
    trainable = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    private(ddp, "_run_ddp_forward")
    vars(ddp)["_run_ddp_forward"] = lambda: sum(parameter.sum().real for parameter in trainable)
    try:
        with torch.enable_grad():
            ddp().backward()
    finally:
        del vars(ddp)["_run_ddp_forward"]
    ddp.zero_grad()


def require_fsdp2() -> None:
    if get_device().type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise DeviceError(f'FSDP2 does not run on CPU in torch {torch.__version__}. Upgrade torch, or use "zero3".')


def shard_with_fsdp2(model: nn.Module, dtype: torch.dtype, blocks: Blocks | None, options: Mapping[str, Any]) -> None:
    """Send rank 0's blocks to the cards one at a time, each rank keeping its shard."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    settings = dict(options)
    if "mesh" not in settings:
        settings["mesh"] = init_device_mesh(get_device().type, (ranks.world_size(),))
    if dtype is not torch.float32 and "mp_policy" not in settings:  # Autocast casts the inputs where it should.
        settings["mp_policy"] = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units = list(_units(model, blocks))
    if blocks is not None and not any(map(blocks, units)):
        raise ArgumentError("blocks chose no module that has parameters of its own. Make it true for each layer.")
    for unit in (*units, model):
        for parameter in unit.parameters():
            if not is_dtensor(parameter):
                parameter.data = parameter.data.to(get_device()).contiguous()
                dist.broadcast(parameter.data, 0)
        # Batch norm's weights must stay in the dtype of its statistics.
        own = {"mp_policy": MixedPrecisionPolicy()} if isinstance(unit, nn.modules.batchnorm._NormBase) else {}
        fully_shard(unit, **{**settings, **own})


def _units(model: nn.Module, blocks: Blocks | None) -> Iterator[nn.Module]:
    """The modules that FSDP2 gathers one by one, innermost first. The root gathers what is left."""

    def count_uses(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    uses, listed = count_uses(model), set(map(id, _listed_layers(model)))
    for module in reversed(list(model.modules())[1:]):
        is_block = blocks(module) if blocks else id(module) in listed
        if is_block or isinstance(module, nn.modules.batchnorm._NormBase):
            own_uses = count_uses(module)
            if own_uses and all(uses[key] == count for key, count in own_uses.items()):  # A tied weight needs the root.
                yield module


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules, which are a transformer's blocks."""
    is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
    for child in module.children():
        if is_list and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _listed_layers(child)
