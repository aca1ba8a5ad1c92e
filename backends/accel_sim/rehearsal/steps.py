"""Counting optimizer steps, and ending the rehearsal after the last.

Several optimizers may share a step, and ZeRO-3 steps one many times. So a step is the first after a backward pass.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from accel_sim.rehearsal import activity, memory, native, record, weights

_MOST_PASSES = 1024  # In one step.
_MOST_CALLS_AFTERWARDS = 4  # Of a model that is being evaluated. That shows its memory, and may go on for hours.


@torch._dynamo.disable
def _ends_of_graph(roots: Any) -> list[Any]:
    """The nodes that give a leaf its gradient. Each has the leaf as its ``variable``."""
    waiting = [root.grad_fn for root in tree_leaves(roots) if isinstance(root, torch.Tensor)]
    seen: dict[Any, None] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen[node] = None
            waiting += [following for following, _ in node.next_functions]
    return [node for node in seen if node.name() == "torch::autograd::AccumulateGrad"]


def _is_expanded_scalar(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and torch._C._has_storage(value)
    return is_plain and native.is_large(value) and not any(value.stride())


@torch._dynamo.disable
def _note_gradients(gradients: tuple[Any, ...]) -> None:
    with torch._C.DisableTorchFunction():
        memory.set_role("gradients", gradients)
        for gradient in gradients:
            # That of weight.sum() is one real number, expanded. Storing it would fill the host's memory.
            if _is_expanded_scalar(gradient):
                native.invent(gradient)


class Steps:
    """Calls ``finish`` when the script begins step ``wanted + 1``, so that it gets to log and save the one before.

    Attributes:
        done: How many steps there have been.
        by_hand: Whether the script has no optimizer, so that updates of its weights were counted instead.
        last: What happened between the last two of them.
    """

    def __init__(self, wanted: int, on_step: Callable[[int], None], finish: Callable[[], NoReturn]) -> None:
        self._wanted, self._on_step, self._finish = wanted, on_step, finish
        self.done, self.by_hand = 0, False
        self.last: activity.Counts | None = None
        self._passes = self._depth = self._calls_afterwards = self._last_write = 0
        self._stepped: set[int] = set()  # The parameters that this step has reached.
        self._process = os.getpid()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for name in ("backward", "grad"):
            setattr(torch.autograd, name, self._counting(getattr(torch.autograd, name)))

    def _counting(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(differentiate)
        def counted(*arguments: Any, **options: Any) -> Any:
            ends = _ends_of_graph(arguments[0] if arguments else options.get("tensors", options.get("outputs")))
            if not self._depth:  # Activation checkpointing may start a pass inside another.
                self._begin_pass([end.variable for end in ends])
            # A sharding library may free a gradient as soon as it has been made.
            trained = [end for end in ends if isinstance(end.variable, torch.nn.Parameter)]
            trained = trained if trained or weights.has_optimizer else ends
            hooks = [end.register_prehook(_note_gradients) for end in trained]
            self._depth += 1
            try:
                return differentiate(*arguments, **options)
            finally:
                self._depth -= 1
                for hook in hooks:
                    hook.remove()

        return counted

    def _begin_pass(self, leaves: list[torch.Tensor]) -> None:
        if os.getpid() != self._process:
            os._exit(0)  # A forked child is training, and nobody would stop it.
        if not weights.has_optimizer and self._were_updated(leaves) and self._passes:
            self.by_hand, self._passes = True, 0
            self._count_step()
        if self.done >= self._wanted:
            self._finish()
        self._passes += 1
        if self._passes > _MOST_PASSES:
            record.on_refusal(f"No optimizer took a step in {_MOST_PASSES} backward passes.")

    @torch._dynamo.disable
    def _were_updated(self, leaves: list[torch.Tensor]) -> bool:
        """Whether the weights have changed since the last pass. If they cannot be seen, each pass is a step."""
        trained = weights.adopt_trained(leaves)
        memory.set_role("weights", trained)
        before, self._last_write = self._last_write, max([self._last_write, *map(native.written_at, trained)])
        return self._last_write > before or not trained

    @torch._dynamo.disable
    def _before_step(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        memory.look(optimizer)

    @torch._dynamo.disable
    def _after_step(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        memory.look(optimizer)
        reached = {id(each) for group in optimizer.param_groups for each in group["params"]}
        is_next = self._passes and (not self._stepped or not self._stepped.isdisjoint(reached))
        self._passes = 0
        if not is_next:  # As for a GAN's second optimizer.
            self._stepped |= reached
            return
        self._stepped = reached
        self._count_step()

    def _count_step(self) -> None:
        if any(record.module_of(frame).endswith("tuner.batch_size_scaling") for frame in record.frames()):
            record.on_refusal("Its first steps are Lightning's search for a batch size. Give it one for the rehearsal.")
        self.last = activity.take_counts()
        self.done += 1
        self._on_step(self.done)
        if self.done == self._wanted:
            register_module_forward_pre_hook(self._after_last_step)

    @torch._dynamo.disable
    def _after_last_step(self, module: torch.nn.Module, inputs: Any) -> None:
        if self._depth or record.depth_in_modules() > 1:
            return
        self._calls_afterwards += 1
        if torch.is_grad_enabled() or self._calls_afterwards > _MOST_CALLS_AFTERWARDS:
            self._finish()
