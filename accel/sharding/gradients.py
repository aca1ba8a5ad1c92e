"""The gradients of a model under DDP or FSDP2, or in one process: when they are reduced, and their global norm."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.device.binding import get_backend
from accel.device.runtime import memory_stats
from accel.distributed.communicator import Communicator
from accel.distributed.reduction import reduce_number
from accel.errors import ShardingError
from accel.launch import ranks
from accel.sharding import fsdp, given_handles
from accel.sharding.handle import ParamHandle
from accel_backends import Limit

_WILL_REDUCE = "_accel_will_reduce"
_SHARE_FOR_WHOLE_GRADIENTS = 0.05  # Of a card's memory.


class GradientWatch:
    """Finds out whether the ranks' losses reached different parameters, for an engine that would not notice."""

    def __init__(self, parameters: Iterable[torch.Tensor], engine: str, remedy: str, in_order: bool) -> None:
        self._engine, self._remedy, self._in_order, self._seen = engine, remedy, in_order, list[int]()
        self._unwatched = list(enumerate(parameters))
        self._comm = Communicator() if self._unwatched else None
        self.watch_trainable()

    def watch_trainable(self) -> None:
        """A frozen parameter takes no hook, so call this again if some may have been unfrozen."""
        for number, parameter in self._unwatched:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._note, number))
        self._unwatched = [each for each in self._unwatched if not each[1].requires_grad]

    def _note(self, number: int, _: torch.Tensor) -> None:
        self._seen.append(number)

    def require_same_on_all_ranks(self) -> None:
        """Collective."""
        seen, self._seen = self._seen if self._in_order else sorted(set(self._seen)), []
        if self._comm and len(set(self._comm.gather_bytes(hashlib.sha256(repr(seen).encode()).digest()))) > 1:
            raise ShardingError(
                f"The ranks' losses reached different parameters, whose gradients {self._engine} mixes up. "
                f"No weight was changed. {self._remedy}"
            )


class Reductions:
    """Tells DDP and FSDP2 whether a pass ends an accumulation, so that the others need not communicate."""

    def __init__(self, model: nn.Module, parameters: Sequence[torch.Tensor], every_pass: bool | None) -> None:
        package = sys.modules.get("torch.distributed.fsdp")
        modules = list(model.modules())
        self._ddp = [module for module in modules if isinstance(module, nn.parallel.DistributedDataParallel)]
        self._fsdp = [module for module in modules if package and isinstance(module, package.FSDPModule)]
        handles = given_handles(parameters)
        self._require_averaged(model, handles)
        if self._fsdp and every_pass is None:
            every_pass = not _whole_gradients_fit(handles)
        self._every_pass = bool(every_pass)
        self._was_last: bool | None = None
        self._watched = self._ddp if ranks.world_size() > 1 else []
        for ddp in self._watched:
            ddp.register_forward_pre_hook(_note_forward)
        for module in self._fsdp:
            if get_backend().may_have(Limit.REDUCE_AVG) and hasattr(module, "set_force_sum_reduction_for_comms"):
                module.set_force_sum_reduction_for_comms(True)
            # Otherwise, ranks that used different parameters would add up gradients that do not belong together.
            if ranks.world_size() > 1 and hasattr(module, "set_reduce_scatter_unused_params"):
                module.set_reduce_scatter_unused_params(True, recurse=False)
        mixes_up = not all(hasattr(module, "set_reduce_scatter_unused_params") for module in self._fsdp)
        self.watch = GradientWatch(
            parameters if mixes_up and ranks.world_size() > 1 else (),
            f"the FSDP2 of torch {torch.__version__}",
            'Upgrade torch, or use "ddp" with options={"find_unused_parameters": True}.',
            in_order=True,
        )

    @property
    def has_fixed_parameters(self) -> bool:
        """Whether only the parameters that were trainable at the start are ever reduced."""
        return bool(self._watched)

    def _require_averaged(self, model: nn.Module, handles: Sequence[ParamHandle]) -> None:
        """Each rank would otherwise train a model of its own, or clip by the norm of a part."""
        size = ranks.world_size()
        under_ddp = {id(each) for ddp in self._ddp if ddp.process_group.size() == size for each in ddp.parameters()}
        for handle in handles:
            parameter: Any = handle.parameter
            if isinstance(handle, fsdp.Fsdp2Param):
                is_known = handle.is_managed() and parameter.device_mesh.size() == size
            else:
                is_known = not handle.is_managed() and not handle.is_sharded
                is_known &= size == 1 or id(parameter) in under_ddp
            if parameter.requires_grad and not is_known:
                names = (name for name, each in model.named_parameters() if each is parameter)
                raise ShardingError(
                    f"Nothing in this model averages the gradient of {next(names, 'one of the parameters')} over all "
                    f"{size} ranks. Pass the DDP wrapper, the DeepSpeed engine, or a model whose root went through "
                    "fully_shard, or let accel.distribute() wrap it. Pipeline and tensor parallelism are not supported."
                )

    def compute_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype that FSDP2 casts the weights to, if it does."""
        dtypes = {policy.param_dtype for policy in fsdp.precision_policies(self._fsdp)}
        return next((dtype for dtype in (torch.float16, torch.bfloat16) if dtype in dtypes), None)

    def prepare_pass(self, is_last: bool) -> None:
        """Call before the pass's forward, when DDP decides."""
        if is_last != self._was_last:
            for ddp in self._ddp:
                ddp.require_backward_grad_sync = is_last  # As its no_sync() does.
            for module in self._fsdp:
                module.set_requires_gradient_sync(is_last or self._every_pass, recurse=False)
                module.set_requires_all_reduce(is_last, recurse=False)  # Between the replicas of hybrid sharding.
            self._was_last = is_last

    def require_reduction(self) -> None:
        """Call before the last backward pass."""
        reduces = [vars(ddp).pop(_WILL_REDUCE, None) for ddp in self._watched]
        if reduces and (False in reduces or True not in reduces):
            raise ShardingError(
                "DDP would not average this update's gradients, so the ranks would drift apart. Compute each loss by "
                "calling the wrapped model, not the module inside it, and only after the previous step() has returned."
            )


def _note_forward(ddp: nn.parallel.DistributedDataParallel, _: object) -> None:
    if torch.is_grad_enabled():
        vars(ddp)[_WILL_REDUCE] = ddp.require_backward_grad_sync


def _whole_gradients_fit(handles: Sequence[ParamHandle]) -> bool:
    """Until FSDP2 reduces a gradient, every rank holds all of it in fp32. Collective."""
    needed = 4 * sum(handle.shape.numel() for handle in handles if handle.parameter.requires_grad)
    return needed <= _SHARE_FOR_WHOLE_GRADIENTS * reduce_number(memory_stats()["total"], "min", Communicator())


class Gradients:
    """This rank's part of the parameters' present gradients, in lists that one foreach kernel can take."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._lists: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            groups: tuple[Any, ...] = ()
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad._values()
            elif type(gradient) is not torch.Tensor and fsdp.is_dtensor(gradient):
                gradient, groups = fsdp.local_gradient(parameter)
            self._lists.setdefault((groups, gradient.device, gradient.dtype), []).append(gradient)

    def __bool__(self) -> bool:
        return bool(self._lists)

    def norm(self) -> torch.Tensor:
        """The 2-norm over the whole model, equal on all ranks. Collective if the gradients are sharded."""
        norms = []
        for (groups, _, dtype), tensors in self._lists.items():
            wide = torch.float32 if dtype.itemsize < 4 else None
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors, 2, dtype=wide)))
            for group in groups:
                square = norm.square().float().to(Communicator(group).device)
                dist.all_reduce(square, group=group)
                norm = square.sqrt()
            norms.append(norm)
        return functools.reduce(lambda one, other: (one.square() + other.to(one).square()).sqrt(), norms)

    def multiply(self, factor: torch.Tensor) -> None:
        for (_, device, _), tensors in self._lists.items():
            torch._foreach_mul_(tensors, factor.to(device))
