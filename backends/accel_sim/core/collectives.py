"""The vendor's collective library: gloo, handed host views of device tensors once the limits have had their say.

Replacing c10d's kernels for the device, rather than subclassing ProcessGroup, leaves torch's own routing by device in
force, and reaches DDP's reducer and the functional collectives as well.
"""

from __future__ import annotations

import functools
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from accel_sim.core.vendor import Silent

if TYPE_CHECKING:
    from accel_sim.core.machine import Machine

_LIST_EXCHANGE_TAG = 0x4CC1
_CARD_NAME_BYTES = 320
_OP_LIMITS = {
    "AVG": "reduce-avg",
    "PREMUL_SUM": "reduce-premul-sum",
    **dict.fromkeys(("BAND", "BOR", "BXOR"), "reduce-bitwise"),
}
_DTYPE_LIMITS = {
    torch.int16: "reduce-int16",
    torch.int32: "reduce-int32",
    torch.int64: "reduce-int64",
    torch.float64: "reduce-float64",
    torch.complex128: "reduce-float64",
}
_WIDENED_FOR_GLOO = {torch.bool: torch.int32, torch.int16: torch.int32}

_library = torch.library.Library("c10d", "IMPL")
# A rehearsal puts its own here. A kernel that only forwards to another goes through `_run`, so that it serves both.
kernels: dict[str, Callable[..., Any]] = {}
_connected: weakref.WeakSet[Any] = weakref.WeakSet()
_machine: Machine


def register(machine: Machine) -> None:
    name = machine.vendor.collectives
    # torch itself refuses a tensor on a device that the backend was not registered for.
    devices = [machine.device_type] if machine.has("collective-host") else [machine.device_type, "cpu"]
    dist.Backend.register_backend(name, _create, extended_api=True, devices=devices)
    dist.Backend.default_device_backend_map[machine.device_type] = name
    register_kernels(machine)


def register_kernels(machine: Machine, wrap: Callable[[Any], Any] = lambda kernel: kernel) -> None:
    global _machine
    _machine = machine
    for op in kernels:
        _library.impl(op, functools.partial(_untraced, wrap(functools.partial(_run, op))), machine.dispatch_key)


def _untraced(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """DDP communicates inside a compiled model's call, and dynamo cannot trace a kernel.

    dynamo is slow to import, so a script that has not imported it is spared that.
    """
    return (torch.compiler.disable(kernel) if "torch._dynamo" in sys.modules else kernel)(*arguments)


def _run(op: str, *arguments: Any) -> Any:
    return kernels[op](*arguments)


def _create(options: Any, vendor_options: Any) -> Any:
    return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    kernels[function.__name__.removeprefix("c10d_")] = function
    return function


def host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu else torch.ops.accel_sim.host_view(tensor.detach())


def _bytes(view: Tensor) -> Tensor:
    return view.contiguous().as_strided((view.numel(),), (1,)).view(torch.uint8)


def _read(tensor: Tensor) -> Tensor:
    return _bytes(host(tensor))


def _work(future: torch.futures.Future[Any]) -> Any:
    return c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def done(tensors: Sequence[Tensor]) -> Any:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(list(tensors))
    return _work(future)


def _options(kind: str, **fields: Any) -> Any:
    options = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _require_alike(name: str, tensors: Sequence[Tensor]) -> None:
    if len({(tensor.numel(), tensor.dtype) for tensor in tensors}) > 1:
        raise RuntimeError(f"{name} needs tensors of one size and dtype.")


def reduce_op_name(boxed_op: Any) -> str | None:
    return None if boxed_op is None else dist.ReduceOp.RedOpType(torch.ops.accel_sim.reduce_op(boxed_op)).name


def check(name: str, tensors: Sequence[Tensor], op: str | None) -> torch.dtype:
    """Hold a collective against the vendor's limits. Returns the dtype that a reduction happens in."""
    for tensor in tensors:
        if tensor.is_cpu:
            _machine.enforce("collective-host", f"{name} was given one on {tensor.device}")
        if not tensor.is_contiguous():
            _machine.enforce("collective-strides", f"{name} over {_machine.vendor.collectives}")
    dtype = _check_reduction(name, op, tensors[0].dtype) if op else tensors[0].dtype
    _machine.check_collective(name, tensors, op)
    _machine.flush()
    return dtype


def _check_reduction(name: str, op: str, dtype: torch.dtype) -> torch.dtype:
    if op in _OP_LIMITS:
        _machine.enforce(_OP_LIMITS[op], op)
    limit = _DTYPE_LIMITS.get(dtype, "")
    is_silent = isinstance(_machine.rules.get(limit), Silent)
    already_narrowed = dtype is torch.float64 and _machine.has("float64")  # That was a hazard of its own.
    if not (is_silent and already_narrowed):
        _machine.enforce(limit, f"{name} of {dtype}" if is_silent else str(dtype))
    if op == "AVG" and not (dtype.is_floating_point or dtype.is_complex):
        _machine.enforce("reduce-avg-integers", str(dtype))
    dtype = torch.float32 if is_silent else _machine.reduction_dtype(dtype)
    return _WIDENED_FOR_GLOO.get(dtype, dtype)


class _Call:
    """One collective, checked. It runs to its end at once, which is one of the orders that async calls may take."""

    def __init__(self, name: str, group: Any, tensors: Sequence[Tensor], op: Any = None) -> None:
        process_group = dist.ProcessGroup.unbox(group)
        self.gloo: Any = process_group._get_backend(torch.device(_machine.device_type))
        self.rank, self.size = self.gloo.rank(), self.gloo.size()
        self._boxed_op, self._op = op, reduce_op_name(op)
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._dtype = check(name, tensors, self._op)
        if _machine.has("shared-card") and name not in ("send", "recv") and process_group not in _connected:
            self._check_cards_differ(next(tensor.device for tensor in tensors if not tensor.is_cpu))
            _connected.add(process_group)

    def _check_cards_differ(self, device: torch.device) -> None:
        card = _machine.card_of(device)
        mine = f"card {card} of {socket.gethostname()}" if card else ""
        rows = torch.empty(self.size, _CARD_NAME_BYTES, dtype=torch.uint8, device="cpu")
        self.gather(list(rows), torch.frombuffer(bytearray(mine.encode().ljust(_CARD_NAME_BYTES)), dtype=torch.uint8))
        cards = [bytes(row.tolist()).decode().strip() for row in rows]
        for card in filter(None, cards):
            if cards.count(card) > 1:
                _machine.enforce("shared-card", f"{cards.count(card)} ranks use {card}")

    def output(self, tensor: Tensor) -> Tensor:
        """A contiguous host tensor to write to. If that takes a copy, ``finish`` carries it back."""
        view = host(tensor)
        if view.is_contiguous():
            return view
        self._copies.append((view, view.contiguous()))
        return self._copies[-1][1]

    def output_bytes(self, tensor: Tensor) -> Tensor:
        return _bytes(self.output(tensor))

    def finish(self) -> None:
        for view, copy in self._copies:
            view.copy_(copy)

    def broadcast(self, data: Tensor, root: int) -> None:
        if len(data):
            self.gloo.broadcast([data], _options("Broadcast", rootRank=root)).wait()

    def gather(self, outputs: list[Tensor], source: Tensor) -> None:
        if len(outputs[self.rank]) != len(source):
            raise RuntimeError("In all_gather, a rank's own output must have the size and dtype of its input.")
        if any(len(output) != len(source) for output in outputs):
            outputs[self.rank].copy_(source)
            for root, output in enumerate(outputs):
                self.broadcast(output, root)
        elif len(source):
            self.gloo.allgather([outputs], [source.clone()]).wait()
        self.finish()

    def reduced(self, view: Tensor) -> Tensor:
        values = view.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        if self._op == "PREMUL_SUM":
            values.mul_(self._factor())
        op = "SUM" if self._op in ("AVG", "PREMUL_SUM") else str(self._op)
        self.gloo.allreduce([values], _options("Allreduce", reduceOp=getattr(dist.ReduceOp, op))).wait()
        if self._op == "AVG":
            values.div_(self.size, rounding_mode=None if values.is_floating_point() else "trunc")
        return values

    def _factor(self) -> Any:
        factor = torch.ops.accel_sim.premul_sum_factor(self._boxed_op)
        return host(factor) if isinstance(factor, Tensor) else factor

    def reduce_scatter(self, output: Tensor, view: Tensor) -> None:
        if output.dtype != view.dtype or view.numel() != self.size * output.numel():
            raise RuntimeError("The input must have the output's dtype, and the group's size times its elements.")
        host(output).copy_(self.reduced(view).view(self.size, *output.shape)[self.rank])

    def exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        sent = {peer: _read(tensor) for peer, tensor in sends.items()}
        received = {peer: self.output_bytes(tensor) for peer, tensor in receives.items()}
        if self.rank in sent and self.rank in received:
            received.pop(self.rank).copy_(sent.pop(self.rank))
        works = [self.gloo.send([data], peer, _LIST_EXCHANGE_TAG) for peer, data in sent.items()]
        works += [self.gloo.recv([data], peer, _LIST_EXCHANGE_TAG) for peer, data in received.items()]
        for work in works:
            work.wait()
        self.finish()

    def receiving(self, work: Any) -> Any:
        """Waiting here for a copy to carry back would hang two ranks that each receive before they send."""
        if not self._copies:
            return work.boxed()
        future: torch.futures.Future[Any] = torch.futures.Future()

        def wait() -> None:
            try:
                work.wait()
                self.finish()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result([])

        threading.Thread(target=wait, daemon=True).start()
        return _work(future)


# The trailing arguments of these ops, the timeout and async_op, differ between releases of torch.


@_kernel
def c10d_allreduce_coalesced_(tensors: list[Tensor], group: Any, op: Any, *rest: Any) -> Any:
    for tensor in tensors:
        host(tensor).copy_(_Call("all_reduce", group, [tensor], op).reduced(host(tensor)))
    return done(tensors)


@_kernel
def c10d_allreduce_(tensors: list[Tensor], group: Any, op: Any, *rest: Any) -> Any:
    return tensors, _run("allreduce_coalesced_", tensors, group, op)


@_kernel
def c10d_reduce_(tensors: list[Tensor], group: Any, op: Any, root: int, *rest: Any) -> Any:
    call = _Call("reduce", group, tensors, op)
    result = call.reduced(host(tensors[0]))
    if call.rank == root:
        host(tensors[0]).copy_(result)
    return done(tensors)


@_kernel
def c10d_broadcast_(tensors: list[Tensor], group: Any, root: int, *rest: Any) -> Any:
    call = _Call("broadcast", group, tensors)
    call.broadcast(_read(tensors[0]) if call.rank == root else call.output_bytes(tensors[0]), root)
    call.finish()
    return tensors, done(tensors)


@_kernel
def c10d_allgather_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    call = _Call("all_gather", group, [*inputs, *outputs[0]])
    call.gather(list(map(call.output_bytes, outputs[0])), _read(inputs[0]))
    return outputs, done(outputs[0])


@_kernel
def c10d_allgather_into_tensor_coalesced_(outputs: list[Tensor], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    for output, source in zip(outputs, inputs, strict=True):
        call = _Call("all_gather", group, [source, output])
        if output.dtype != source.dtype or output.numel() != call.size * source.numel():
            raise RuntimeError("The output must have the input's dtype, and the group's size times its elements.")
        call.gather(list(call.output_bytes(output).view(call.size, source.nbytes)), _read(source))
    return done(outputs)


@_kernel
def c10d__allgather_base_(output: Tensor, source: Tensor, group: Any, *rest: Any) -> Any:
    return output, _run("allgather_into_tensor_coalesced_", [output], [source], group)


@_kernel
def c10d_allgather_coalesced_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    _machine.enforce("gather-coalesced")
    for source, *parts in zip(inputs, *outputs, strict=True):  # There is one list of outputs for each rank.
        c10d_allgather_([parts], [source], group)
    return done([output for row in outputs for output in row])


@_kernel
def c10d_reduce_scatter_(outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, op: Any, *rest: Any) -> Any:
    call = _Call("reduce_scatter", group, [*outputs, *inputs[0]], op)
    output, parts = outputs[0], inputs[0]
    if len(parts) != call.size or any(part.dtype != output.dtype for part in parts):
        raise RuntimeError("reduce_scatter needs one input for each rank, all of the output's dtype.")
    if parts[call.rank].numel() != output.numel():
        raise RuntimeError("In reduce_scatter, a rank's output must have the size of its own entry of the inputs.")
    total = call.reduced(torch.cat([host(part).reshape(-1) for part in parts]))
    host(output).copy_(total.split([part.numel() for part in parts])[call.rank].view(output.shape))
    return outputs, done(outputs)


@_kernel
def c10d_reduce_scatter_tensor_coalesced_(
    outputs: list[Tensor], inputs: list[Tensor], group: Any, op: Any, *rest: Any
) -> Any:
    for output, source in zip(outputs, inputs, strict=True):
        _Call("reduce_scatter", group, [output, source], op).reduce_scatter(output, host(source))
    return done(outputs)


@_kernel
def c10d__reduce_scatter_base_(output: Tensor, source: Tensor, group: Any, op: Any, *rest: Any) -> Any:
    return output, _run("reduce_scatter_tensor_coalesced_", [output], [source], group, op)


@_kernel
def c10d_gather_(outputs: list[list[Tensor]], inputs: list[Tensor], group: Any, root: int, *rest: Any) -> Any:
    parts = outputs[0] if outputs else []
    _require_alike("gather", [*inputs, *parts])
    _Call("gather", group, [*inputs, *parts]).exchange({root: inputs[0]}, dict(enumerate(parts)))
    return done(parts)


@_kernel
def c10d_scatter_(outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, root: int, *rest: Any) -> Any:
    parts = inputs[0] if inputs else []
    _require_alike("scatter", [*outputs, *parts])
    _Call("scatter", group, [*outputs, *parts]).exchange(dict(enumerate(parts)), {root: outputs[0]})
    return outputs, done(outputs)


@_kernel
def c10d_alltoall_(outputs: list[Tensor], inputs: list[Tensor], group: Any, *rest: Any) -> Any:
    _Call("all_to_all", group, [*inputs, *outputs]).exchange(dict(enumerate(inputs)), dict(enumerate(outputs)))
    return outputs, done(outputs)


@_kernel
def c10d_alltoall_base_(
    output: Tensor, source: Tensor, group: Any, output_sizes: list[int], input_sizes: list[int], *rest: Any
) -> Any:
    call = _Call("all_to_all", group, [source, output])
    sent = host(source).contiguous()
    call.gloo.alltoall_base(call.output(output), sent, output_sizes, input_sizes, _options("AllToAll")).wait()
    call.finish()
    return done([output])


@_kernel
def c10d_send(tensors: list[Tensor], group: Any, peer: int, tag: int) -> Any:
    return _Call("send", group, tensors).gloo.send([_read(tensors[0])], peer, tag).boxed()


@_kernel
def c10d_recv_(tensors: list[Tensor], group: Any, peer: int, tag: int) -> Any:
    call = _Call("recv", group, tensors)
    return call.receiving(call.gloo.recv([call.output_bytes(tensors[0])], peer, tag))


@_kernel
def c10d_recv_any_source_(tensors: list[Tensor], group: Any, tag: int) -> Any:
    _machine.enforce("recv-any")
    call = _Call("recv", group, tensors)
    return call.receiving(call.gloo.recv_anysource([call.output_bytes(tensors[0])], tag))


@_kernel
def c10d_barrier(tensor: Tensor, group: Any, *rest: Any) -> Any:
    _Call("barrier", group, [tensor]).gloo.barrier(_options("Barrier")).wait()
    _machine.synchronize()  # Unlike the other collectives, it makes the host wait.
    return done([])
