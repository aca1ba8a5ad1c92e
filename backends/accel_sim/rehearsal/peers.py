"""Collectives for rank 0 of many. Every other rank is taken to hold what this one does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor

from accel_sim.core import collectives
from accel_sim.core.collectives import done, host
from accel_sim.rehearsal import activity, joining, native, record

_library = torch.library.Library("c10d", "IMPL")
_kernels: dict[str, Callable[..., Any]] = {}


class _Call:
    """One collective, checked as the vendor's library would, and counted by its whole tensor."""

    def __init__(self, name: str, group: Any, tensors: Sequence[Tensor], whole: Sequence[Tensor], op: Any = None):
        process_group = dist.ProcessGroup.unbox(group)
        self.rank, self.size = process_group.rank(), process_group.size()
        self._op = collectives.reduce_op_name(op)
        on_card = not all(tensor.is_cpu for tensor in tensors)
        process_group._get_backend(torch.device(native.machine.device_type if on_card else "cpu"))  # It may raise.
        if on_card:
            collectives.check(name, tensors, self._op)
        if self.size > 1:
            activity.count_bytes(name, sum(tensor.nbytes for tensor in whole))
        if self.size > 1 and on_card:
            joining.check_card_was_chosen()

    def receive(self, output: Tensor, source: Tensor | None, copies: int = 1) -> None:
        """Fill ``output`` with copies of ``source``, reduced if this is a reduction. None leaves it as it is."""
        target = host(output)
        if source is not None and not (native.is_large(output) and native.is_invented(source)):
            values = host(source).flatten().repeat(copies)
            if values.dtype is not torch.bool and self._op in ("SUM", "PREMUL_SUM", "PRODUCT"):
                values = values**self.size if self._op == "PRODUCT" else values * self.size
            target.copy_(values.view(target.shape))
            if native.is_large(output) and not output.is_floating_point():
                return  # Real bytes or ids, such as a pickled object, would lose their values.
        if self.size > 1 or (source is not None and native.is_invented(source)):
            native.invent(output)


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    _kernels[function.__name__.removeprefix("c10d_")] = function
    return function


def _require_parts(whole: Tensor, part: Tensor, count: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != count * part.numel():
        raise RuntimeError("The larger tensor must have the smaller's dtype, and the group's size times its elements.")


@_kernel
def c10d_allreduce_coalesced_(tensors: list[Tensor], group: Any, op: Any, *rest: Any) -> Any:
    for tensor in tensors:
        _Call("all_reduce", group, [tensor], [tensor], op).receive(tensor, tensor)
    return done(tensors)


@_kernel
def c10d_reduce_(tensors: list[Tensor], group: Any, op: Any, root: int, *rest: Any) -> Any:
    call = _Call("reduce", group, tensors, tensors, op)
    if call.rank == root:
        call.receive(tensors[0], tensors[0])
    return done(tensors)


@_kernel
def c10d_broadcast_(tensors: list[Tensor], group: Any, root: int, *rest: Any) -> Any:
    call = _Call("broadcast", group, tensors, tensors)
    if call.rank != root:
        call.receive(tensors[0], None)
    return tensors, done(tensors)


def _gather(name: str, parts: list[Tensor], source: Tensor, group: Any) -> None:
    call = _Call(name, group, [source, *parts], parts or [source])
    for part in parts:
        call.receive(part, source if part.numel() == source.numel() else None)


@_kernel
def c10d_allgather_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    _gather("all_gather", outputs[0], inputs[0], group)
    return outputs, done(outputs[0])


@_kernel
def c10d_allgather_coalesced_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    if not inputs[0].is_cpu:
        native.machine.enforce("gather-coalesced")
    for source, *parts in zip(inputs, *outputs, strict=True):
        _gather("all_gather", parts, source, group)
    return done([output for row in outputs for output in row])


@_kernel
def c10d_gather_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    _gather("gather", outputs[0] if outputs else [], inputs[0], group)
    return done(outputs[0] if outputs else [])


@_kernel
def c10d_allgather_into_tensor_coalesced_(outputs: list[Tensor], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    for output, source in zip(outputs, inputs, strict=True):
        call = _Call("all_gather", group, [source, output], [output])
        _require_parts(output, source, call.size)
        call.receive(output, source, call.size)
    return done(outputs)


@_kernel
def c10d_reduce_scatter_(outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, op: Any, *rest: Any) -> Any:
    call = _Call("reduce_scatter", group, [*outputs, *inputs[0]], inputs[0], op)
    call.receive(outputs[0], inputs[0][call.rank])
    return outputs, done(outputs)


@_kernel
def c10d_reduce_scatter_tensor_coalesced_(
    outputs: list[Tensor], inputs: list[Tensor], group: Any, op: Any, *rest: Any
) -> Any:
    for output, source in zip(outputs, inputs, strict=True):
        call = _Call("reduce_scatter", group, [output, source], [source], op)
        _require_parts(source, output, call.size)
        call.receive(output, host(source).reshape(call.size, output.numel())[call.rank])
    return done(outputs)


@_kernel
def c10d_scatter_(outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, root: int, *rest: Any) -> Any:
    parts = inputs[0] if inputs else []
    call = _Call("scatter", group, [*outputs, *parts], parts or outputs)
    if call.rank == root:
        host(outputs[0]).copy_(host(parts[root]))
    else:
        call.receive(outputs[0], None)
    return outputs, done(outputs)


@_kernel
def c10d_alltoall_(outputs: list[Tensor], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    call = _Call("all_to_all", group, [*inputs, *outputs], inputs)
    for output in outputs:
        call.receive(output, inputs[call.rank] if output.numel() == inputs[call.rank].numel() else None)
    return outputs, done(outputs)


@_kernel
def c10d_alltoall_base_(
    output: Tensor, source: Tensor, group: Any, output_sizes: list[int], input_sizes: list[int], *rest: Any
) -> Any:
    call = _Call("all_to_all", group, [source, output], [source])
    own = host(source).split(input_sizes or max(len(source) // call.size, 1))[call.rank]
    if output.numel() == call.size * own.numel():
        call.receive(output, own, call.size)
    else:
        native.invent(output)
        host(output).zero_()
    return done([output])


def _refuse_point_to_point(*arguments: Any) -> NoReturn:
    record.on_refusal(
        "Pipeline parallelism, and any other use of send and recv, gives each rank different work, so one rank cannot "
        "stand for all. Rehearse the largest stage as a model of its own."
    )


_kernels.update(dict.fromkeys(("send", "recv_", "recv_any_source_"), _refuse_point_to_point))


@_kernel
def c10d_barrier(tensor: Tensor, group: Any, *rest: Any) -> Any:
    if not tensor.is_cpu:
        _Call("barrier", group, [tensor], [])
        native.machine.synchronize()
    return done([])


def install() -> None:
    collectives.kernels.update(_kernels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch remarks on a kernel that replaces one of its own.
        for op, kernel in collectives.kernels.items():
            _library.impl(op, torch._dynamo.disable(kernel), "CPU")  # dynamo would trace it under compile(DDP(...)).
