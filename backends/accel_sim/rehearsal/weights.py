"""Where invented values begin: in parameters, and in what optimizers and sharding libraries keep for them.

Size alone decides nothing, so a large tensor of the user's data keeps its values.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from accel_sim.core import sdpa
from accel_sim.core.after_import import after_import
from accel_sim.rehearsal import native, record

_KEEPING_STATE = (
    *("torch.optim.", "torch.distributed.fsdp.", "torch.distributed.optim.", "torch.nn.parallel."),
    *("deepspeed.runtime.", "deepspeed.ops.", "accel.ema.", "accel.training.", "accel.sharding.", "accel.nn.init"),
)
_LOADING = ("transformers.modeling_utils", "transformers.core_model_loading", "accelerate.utils.modeling")

# A weak reference to a parameter would stop torch from swapping it, so they are found through their modules.
modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_not_done: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
has_optimizer = False


def _invent(parameter: Tensor, even_if_shared: bool = False) -> bool:
    """Returns False if another tensor shares the memory, and may be the user's data."""
    is_done = True
    for part in native.plain_parts(parameter):
        if part.is_meta or not part.is_floating_point() or part.layout != torch.strided or native.is_invented(part):
            continue
        if part.is_cpu and part is parameter:  # The source, such as a mapped file or an array, is left alone.
            part.data = torch.empty_like(part) if native.is_large(part) else part.detach().clone()
        is_own = native.owns_its_memory(part)
        if is_own or even_if_shared:
            native.invent(part, drop_values=is_own and native.is_large(part))
        else:
            is_done = False
    return is_done


def _adopt(module: nn.Module) -> None:
    modules[id(module)] = _not_done[id(module)] = module
    for key, each in list(_not_done.items()):  # The constructor's own name for a tensor has often gone by now.
        outcomes = [_invent(parameter) for parameter in each._parameters.values() if parameter is not None]
        if all(outcomes):
            _not_done.pop(key, None)


def _then(method: Callable[..., Any], after: Callable[[Any], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def both(self: Any, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        if not torch.compiler.is_compiling():
            after(self)
        return result

    return both


def _adopt_optimizer(optimizer: torch.optim.Optimizer) -> None:
    global has_optimizer
    has_optimizer = True
    for parameter in optimizer.param_groups[-1]["params"]:
        is_bare = not isinstance(parameter, nn.Parameter)  # It may be a view that a library relies on.
        for part in native.plain_parts(parameter) if is_bare else ():
            native.invent(part)
        _invent(parameter, even_if_shared=True)


def adopt_trained(leaves: list[Tensor]) -> list[Tensor]:
    """The weights among the leaves of a backward pass, for a script with no optimizer to name them."""
    chosen = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves
    parts = [part for leaf in chosen for part in native.plain_parts(leaf) if torch._C._has_storage(part)]
    for part in parts:
        if not native.is_invented(part):
            native.invent(part)
    return parts


def _makes_weights(op: str) -> bool:
    """Whether a large fill or copy is of weights or of their state. If so it need not touch the memory."""
    actor = next((frame for frame in record.frames() if _acts_by_itself(record.module_of(frame))), None)
    if actor is None:
        return False
    if record.module_of(actor).startswith(_LOADING):
        return True
    if op == "aten::copy_":
        return False
    if record.module_of(actor).startswith(_KEEPING_STATE):
        return True
    if isinstance(record.first_argument(actor), torch.optim.Optimizer):
        return True
    # A constructor's zeros and ones may become a mask or a table of positions.
    return op in ("aten::normal_", "aten::uniform_") and _is_building_module()


def _acts_by_itself(module: str) -> bool:
    return not module.startswith(("torch.", "contextlib")) or module.startswith(_KEEPING_STATE)


def _is_building_module() -> bool:
    builders = (record.first_argument(frame) for frame in record.frames() if frame.f_code.co_name == "__init__")
    return isinstance(next(builders, None), nn.Module)


def _attend_without_masks(attend: Callable[[sdpa.Arguments], Tensor], call: sdpa.Arguments) -> Tensor:
    """Unfused attention would build a real mask for each layer, only to add it to scores that have no values."""
    native.library.sim_discard_values(native.is_hollow(call.query))
    try:
        return attend(call)
    finally:
        native.library.sim_discard_values(False)


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *arguments: 0


def _skip_host_optimizers(builders: ModuleType) -> None:
    """DeepSpeed's optimizers for offloading take minutes to compile, and would then fill the host's memory."""
    load = builders.OpBuilder.load
    builders.OpBuilder.load = lambda builder, *arguments, **options: (
        _NoKernels()
        if builder.name in ("cpu_adam", "cpu_adagrad", "cpu_lion")
        else load(builder, *arguments, **options)
    )


def install() -> None:
    native.on("large-write", lambda op: native.answer(_makes_weights(op)))
    sdpa.around = _attend_without_masks
    for name in ("register_parameter", "_apply", "__setstate__"):
        setattr(nn.Module, name, _then(getattr(nn.Module, name), _adopt))
    optimizer: Any = torch.optim.Optimizer
    optimizer.add_param_group = _then(optimizer.add_param_group, _adopt_optimizer)
    after_import("deepspeed.ops.op_builder.builder", _skip_host_optimizers)
