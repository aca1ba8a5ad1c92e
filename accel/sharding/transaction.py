"""Edits of many parameters on many ranks that either finish everywhere or leave everything as it was."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from accel.device.transfers import copy_into
from accel.distributed.agreement import Agreement
from accel.interrupts import Uninterrupted
from accel.sharding.handle import ParamHandle, finish_writes

_ATTEMPTS = 3


@contextlib.contextmanager
def transaction(call: str, signatures: Mapping[Any, str], signals: Uninterrupted) -> Iterator[Transaction]:
    """Unless the block gets as far as ``commit()`` on every rank of some groups, undo it and raise on all of them.

    ``signatures`` is that of ``Agreement``. Signals wait, so that they cannot get the ranks' collectives out of step.
    """
    edit = Transaction(Agreement(call, signatures), signals)
    try:
        yield edit
    except BaseException as error:
        try:
            edit.roll_back()
        finally:
            edit.agreement.report(error)
        raise


class Transaction:
    """The steps that undo an edit on this rank, and the votes on whether to keep it."""

    def __init__(self, agreement: Agreement, signals: Uninterrupted) -> None:
        self.agreement, self._signals = agreement, signals
        self._undo: list[Callable[[], object]] = []
        self._handles: list[ParamHandle] = []

    def on_roll_back(self, step: Callable[[], object]) -> None:
        """``step`` may be run more than once."""
        self._undo.append(step)

    def back_up(self, handle: ParamHandle, *, lasting: bool = True, device: torch.device | str = "cpu") -> None:
        """Copy this rank's values to ``device``, for a roll-back. A ``lasting`` edit changes the master too."""
        handle.require_writable(lasting=lasting)
        if handle.parameter.is_meta:
            return
        self._handles.append(handle)
        master = handle.master() if lasting else None
        for tensor in (handle.held_copy(), master and master.values):
            if tensor is not None:
                self.on_roll_back(functools.partial(copy_into, tensor, tensor.to(device, copy=True)))
        data = None if handle.is_sharded else handle.parameter.data
        self.on_roll_back(functools.partial(_restore, handle, data, handle.local().to(device, copy=True), lasting))

    def write(
        self, updates: Iterable[tuple[ParamHandle, torch.Tensor]], *, lasting: bool = True, host_backup: bool = True
    ) -> None:
        """Overwrite each handle's shard. Without ``host_backup``, its backup goes to the device of its new values."""
        failure = None
        for handle, new in updates:  # These may come from collectives, so a rank that has failed still takes them all.
            if failure is None:
                try:
                    self._write(handle, new, lasting, torch.device("cpu") if host_backup else new.device)
                except BaseException as error:
                    failure = error
        if failure is not None:
            raise failure
        finish_writes(self._handles)

    def _write(self, handle: ParamHandle, new: torch.Tensor, lasting: bool, backup_device: torch.device) -> None:
        handle.drop_copies()
        self.back_up(handle, lasting=lasting, device=backup_device)
        self.on_roll_back(functools.partial(handle.drop_copies, abandoned=True))
        with handle.overwriting() as values:
            copy_into(values, new)
        if lasting:
            handle.update_master()

    @contextlib.contextmanager
    def user_code(self, *, may_be_left: bool = False) -> Iterator[None]:
        """A block that signals may interrupt. If it ``may_be_left``, closing a generator inside it is no failure."""
        try:
            with self._signals.allowed():
                yield
        except GeneratorExit:
            if may_be_left:
                self.agreement.leave()
            raise

    def confirm(self, *, last: bool = False) -> None:
        """Raise unless every rank has got this far without a failure or a signal."""
        with self._signals.allowed():
            pass
        self.agreement.confirm(last=last)

    def commit(self) -> None:
        self.confirm(last=True)
        self._undo, self._handles = [], []

    def roll_back(self) -> None:
        """Undo the edits, last first, which also suits parameters that share memory. No failure stops the rest."""
        failures: list[BaseException] = []
        steps, self._undo = self._undo, []
        steps.insert(0, functools.partial(finish_writes, self._handles))
        for step in reversed(steps):
            for _ in range(_ATTEMPTS):
                try:
                    step()
                    break
                except BaseException as error:
                    failures.append(error)
        self._handles = []
        if failures:
            raise failures[0]


def _restore(handle: ParamHandle, data: torch.Tensor | None, old: torch.Tensor, lasting: bool) -> None:
    if data is not None:
        # If the block has pointed .data elsewhere, that memory may be another parameter's.
        was_moved = (handle.parameter.dtype, handle.parameter.device) != (data.dtype, data.device)
        if lasting or not was_moved:  # A model that is moved or cast inside applied() stays so.
            handle.parameter.data = data
    with handle.overwriting() as values:
        copy_into(values, old)
