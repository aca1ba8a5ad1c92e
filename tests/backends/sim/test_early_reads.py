"""The host may use the target of a non-blocking copy only after a wait that covers that copy."""

import copy
import faulthandler
import io
import pickle
import random
import re
import signal

import numpy as np
import pytest
import torch

import accel
from support import CUDA, python

CHIPS = ("hpu", "hpu-lazy", "npu", "h100")


def on_card(size=8):
    return torch.arange(float(size)).to(accel.get_device())


def copied(size=8):
    return on_card(size).to("cpu", non_blocking=True)


def is_early(read):
    try:
        read()
    except RuntimeError as error:
        assert re.search(r"test_early_reads.py:\d+: early-read \(copied at \S+early_reads.py:\d+\)", str(error))
        return True
    return False


def module():
    return accel.get_backend().module


READERS = {
    "sum": lambda host: host.sum(),
    "item": lambda host: host[3].item(),
    "tolist": lambda host: host.tolist(),
    "operator": lambda host: host + 1,
    "numpy": lambda host: np.mean(host.numpy()),
    "print": repr,
    "clone": lambda host: host.clone(),
    "write": lambda host: host.zero_(),
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
    "save": lambda host: torch.save(host, io.BytesIO()),
}


@pytest.mark.accel(*CHIPS)
def test_every_way_to_read_is_caught_until_the_host_has_waited():
    for name, read in READERS.items():
        assert is_early(lambda read=read: read(copied())), name
        host = copied()
        accel.synchronize()
        assert not is_early(lambda read=read, host=host: read(host)), name


@pytest.mark.accel("npu")
def test_catching_an_early_print_leaves_torchs_dispatch_as_it_was():
    """While its frame lives, torch's printing switches some dispatch keys off."""
    before = str(torch._C._dispatch_tls_local_exclude_set())  # In torch 2.6 these sets have no ==.
    assert is_early(lambda: repr(copied()))
    assert str(torch._C._dispatch_tls_local_exclude_set()) == before


@pytest.mark.accel(*CHIPS)
def test_what_waits_for_the_copy():
    def event():
        done = module().Event()
        done.record()
        done.synchronize()

    for wait in (event, lambda: module().current_stream().synchronize(), on_card(1).item, on_card().cpu):
        host = copied()
        wait()
        assert host.tolist() == list(range(8))


@pytest.mark.accel(*CHIPS)
def test_what_does_not_wait_for_it():
    earlier = module().Event()
    earlier.record()
    x = on_card()
    for no_wait in (earlier.synchronize, module().Stream().synchronize, accel.mark_step, x.exp):
        host = copied()
        no_wait()
        assert is_early(host.tolist)


@pytest.mark.accel(*CHIPS)
def test_using_the_target_without_its_values_is_no_read():
    host = copied()
    view, array = host[2:].view(2, 3), host.numpy()
    assert (view.shape, host.is_pinned()) == ((2, 3), True)
    back = host.to(accel.get_device(), non_blocking=True)  # The stream orders it behind the first copy.
    accel.synchronize()
    assert array.tolist() == back.tolist() == list(range(8))


@pytest.mark.accel(*CHIPS)
def test_slices_of_one_pinned_buffer_are_told_apart():
    buffer, values = torch.zeros(16, pin_memory=True), on_card()
    buffer[:8].copy_(values, non_blocking=True)
    accel.synchronize()
    buffer[8:].copy_(values, non_blocking=True)
    assert buffer[:8].tolist() == list(range(8))


@pytest.mark.accel("npu")
def test_a_copy_to_pageable_memory_waits():
    assert torch.zeros(8).copy_(on_card(), non_blocking=True).tolist() == list(range(8))


@pytest.mark.accel("npu", "h100")
@pytest.mark.parametrize("seed", range(5))
def test_any_program_of_streams_and_events_agrees_with_happens_before(seed):
    """The reference keeps, for each stream and event, the set of copies that come before it."""
    draw, values = random.Random(seed), on_card()
    streams = {module().Stream(): set() for _ in range(3)}
    events, targets, finished = {}, [], set()
    for _ in range(200):
        stream, action = draw.choice(list(streams)), draw.choice(["copy", "record", "order", "wait", "read"])
        event = draw.choice(list(events)[-4:] or [None])
        if action == "copy":
            with module().stream(stream):
                targets.append(values.to("cpu", non_blocking=True))
            streams[stream].add(len(targets) - 1)
        elif action == "record":
            events[stream.record_event()] = set(streams[stream])
        elif action == "order" and event is not None:
            stream.wait_event(event)
            streams[stream] |= events[event]
        elif action == "wait":
            waited = stream if event is None or draw.random() < 0.3 else event
            waited.synchronize()
            finished |= {**streams, **events}[waited]
        elif action == "read" and targets:
            number = draw.choice(range(len(targets))[-5:])
            assert is_early(targets[number].tolist) == (number not in finished)
            finished.add(number)  # A copy is reported once.


@pytest.mark.accel("npu")
def test_a_read_by_several_threads_is_caught():
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert is_early(lambda: copied(2**20).sum())
        assert is_early(lambda: copied(2**20) * 2)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.accel("npu")
def test_another_handler_of_faults_causes_no_crash():
    host = copied()
    faulthandler.disable()
    faulthandler.enable(2)
    assert host.tolist() == list(range(8))
    assert is_early(copied().tolist)


def test_outside_strict_mode_the_values_are_right_and_a_real_crash_is_still_one():
    code = """
        import ctypes, faulthandler, torch
        from accel_sim.core import hazards
        faulthandler.enable()
        print(torch.arange(5).npu().to("cpu", non_blocking=True).sum().item())
        print(*(finding.message for finding in hazards.take()), flush=True)
        ctypes.string_at(8)
    """
    result = python(code, check=False, ACCEL_SIMULATE="npu")
    assert result.stdout.startswith("10\n<string>:5: early-read ")
    assert result.returncode == -signal.SIGSEGV
    assert "Fatal Python error: Segmentation fault" in result.stderr


@pytest.mark.accel(CUDA)
def test_cudas_sync_debug_mode_shows_what_waits():
    x, pinned = on_card(), torch.ones(8, pin_memory=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pinned.copy_(pinned.cuda(non_blocking=True) + x * torch.tensor(2.0), non_blocking=True)
        for wait in (x[0].item, x.cpu, x.nonzero, lambda: x[x > 1], lambda: torch.tensor([1], device="cuda")):
            with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
                wait()
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing CUDA operation"):
            assert x[1].item() == 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
