"""This process as rank 0 of many. Every other rank is taken to hold what this one does."""

from __future__ import annotations

import datetime
import functools
import importlib
import inspect
import os
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor

from accel_sim.core import collectives
from accel_sim.core.collectives import done, host
from accel_sim.rehearsal import activity, native, record

_PATIENCE_SECONDS = 2  # For a key in the store, which another thread might still set.
_library = torch.library.Library("c10d", "IMPL")
_kernels: dict[str, Callable[..., Any]] = {}
world_size = 1  # As the script made it.
on_unchosen_card: record.Where | None = None  # The first collective, if the script had set no device by then.
_has_chosen_card = False


def _check_card_was_chosen() -> None:
    """Card 0 is right for rank 0 either way, so only the missing call shows that the other ranks would share it."""
    global on_unchosen_card
    has_choice = native.machine.device_count() > 1 and not native.machine.has("second-index")
    if has_choice and not _has_chosen_card:
        on_unchosen_card = on_unchosen_card or record.here()


def _watch_choice_of_card(owner: Any, name: str) -> None:
    choose = getattr(owner, name)

    def note_and_choose(index: int) -> None:
        global _has_chosen_card
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        _has_chosen_card |= any(name.startswith("set_device") for name in callers)  # Not a passing `with device(0)`.
        choose(index)

    setattr(owner, name, note_and_choose)


class _Call:
    """One collective, checked as the vendor's library would, and counted by its whole tensor."""

    def __init__(self, name: str, group: Any, tensors: Sequence[Tensor], whole: Sequence[Tensor], op: Any = None):
        process_group = dist.ProcessGroup.unbox(group)
        self.rank, self.size = process_group.rank(), process_group.size()
        self._op = collectives.name_of(op)
        on_card = not all(tensor.is_cpu for tensor in tensors)
        process_group._get_backend(torch.device(native.machine.device_type if on_card else "cpu"))  # It may raise.
        if on_card:
            collectives.check(name, tensors, self._op)
        if self.size > 1:
            activity.count_bytes(name, sum(tensor.nbytes for tensor in whole))
        if self.size > 1 and on_card:
            _check_card_was_chosen()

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
    # Under torch.compile(DDP(...)), dynamo would trace into it.
    _kernels[function.__name__.removeprefix("c10d_")] = torch._dynamo.disable(function)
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
def c10d_allreduce_(tensors: list[Tensor], group: Any, op: Any, *rest: Any) -> Any:
    return tensors, c10d_allreduce_coalesced_(tensors, group, op)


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
def c10d__allgather_base_(output: Tensor, source: Tensor, group: Any, *rest: Any) -> Any:
    return output, c10d_allgather_into_tensor_coalesced_([output], [source], group)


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
def c10d__reduce_scatter_base_(output: Tensor, source: Tensor, group: Any, op: Any, *rest: Any) -> Any:
    return output, c10d_reduce_scatter_tensor_coalesced_([output], [source], group, op)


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


@torch._dynamo.disable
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


# Starting a group with nobody else there.


def _keep_gloo_alone() -> None:
    """The process group keeps its size. The library beneath it, which no collective reaches, has one member."""
    gloo: Any = dist.ProcessGroupGloo
    start = gloo.__init__

    def start_alone(library: Any, store: Any, rank: int, size: int, *arguments: Any, **options: Any) -> None:
        global world_size
        world_size = max(world_size, size)
        start(library, dist.HashStore(), 0, 1, *arguments, **options)

    gloo.__init__ = start_alone


def _without_waiting(method: Callable[..., Any], store: Any, keys: Any, *arguments: Any) -> Any:
    wanted = [keys] if isinstance(keys, str) else keys
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not store.check(wanted):
        if time.monotonic() > deadline:
            record.on_refusal(f"It waits for another rank to put {wanted[0]!r} in the job's store, and none will.")
        time.sleep(0.01)
    return method(store, keys, *arguments)


def _keep_stores_alone() -> None:
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    rendezvous._create_c10d_store = lambda *arguments, **options: dist.HashStore()
    for name in ("get", "wait", "multi_get"):
        method = getattr(dist.Store, name)
        setattr(dist.Store, name, lambda *arguments, method=method: _without_waiting(method, *arguments))
    server: Any = dist.TCPStore
    serve = server.__init__
    server.__init__ = lambda store, *arguments, **options: serve(
        store, "127.0.0.1", 0, is_master=True, timeout=datetime.timedelta(minutes=1), wait_for_workers=False
    )


def _run_first_only(
    fn: Callable[..., Any], args: Sequence[Any] = (), nprocs: int = 1, join: bool = True, *rest: Any, **options: Any
) -> None:
    """In place of ``torch.multiprocessing.spawn``."""
    if not join:
        record.on_refusal(
            "It starts its ranks with join=False, and carries on beside them. Rehearse one rank's script."
        )
    fn(0, *args)


def _refuse_to_start_ranks() -> None:
    """As Lightning would. Each rank would build the whole model on the host, with real values."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unless_a_rank(*arguments: Any, **options: Any) -> None:
        variables = inspect.signature(start).bind(*arguments, **options).arguments.get("env") or {}
        if any(variables.get(name, "0") not in ("0", os.environ.get(name)) for name in ("RANK", "LOCAL_RANK")):
            record.on_refusal("It starts its other ranks as processes. Pass --ranks, so that it finds them started.")
        start(*arguments, **options)

    subprocess.Popen.__init__ = start_unless_a_rank  # type: ignore[method-assign]


def install() -> None:
    collectives.kernels.update(_kernels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch remarks on a kernel that replaces one of its own.
        for op, kernel in _kernels.items():
            _library.impl(op, kernel, "CPU")
    _watch_choice_of_card(native.machine, "set_device")
    _watch_choice_of_card(torch._C, "_accelerator_setDeviceIndex")
    _keep_gloo_alone()
    _keep_stores_alone()
    _refuse_to_start_ranks()
    for module in (torch.multiprocessing, importlib.import_module("torch.multiprocessing.spawn")):
        for name in ("spawn", "start_processes"):
            setattr(module, name, _run_first_only)
