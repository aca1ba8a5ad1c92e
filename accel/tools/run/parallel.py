"""``DistributedDataParallel`` and ``DataParallel``."""

from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from accel.device.binding import to_device
from accel.tools.run import cards, journal
from accel.tools.run.devices import backend
from accel.tools.run.patching import Function, by_name, replace
from accel_backends import Limit


def _distributed(original: Function, /, *args: Any, **kwargs: Any) -> None:
    given = by_name(original, args, kwargs)
    if asked := given.get("device_ids"):
        # An index, unlike None, keeps DDP moving each batch to the card.
        own = None if backend.may_have(Limit.DDP_DEVICE_IDS) else [cards.backend_index(device) for device in asked]
        if own != list(asked):
            journal.record(f"DistributedDataParallel's device_ids -> {own}")
        given.update(device_ids=own, output_device=None)
    original(**given)


def _on_one_card(
    _: Function, wrapper: Any, module: torch.nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
) -> None:
    """torch's DataParallel is built on CUDA's own scatter and gather."""
    journal.record("DataParallel -> one card")
    torch.nn.Module.__init__(wrapper)
    first, *_others = device_ids or [cards.current_device()]
    wrapper.module, wrapper.dim = module, dim
    wrapper.device_ids, wrapper.output_device, wrapper.src_device_obj = [first], first, cards.card(first)
    module.to(wrapper.src_device_obj)


def _forward_on_one_card(_: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = to_device((args, kwargs), device=wrapper.src_device_obj)
    return wrapper.module(*args, **kwargs)


def _call_on_one_card(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(original, args, kwargs)
    inputs = given["inputs"] if isinstance(given["inputs"], tuple) else (given["inputs"],)
    return DataParallel(given["module"], given.get("device_ids"))(*inputs, **given.get("module_kwargs") or {})


def install() -> None:
    replace(DistributedDataParallel, "__init__", _distributed)
    replace(DataParallel, "__init__", _on_one_card)
    replace(DataParallel, "forward", _forward_on_one_card)
    replace(torch.nn.parallel, "data_parallel", _call_on_one_card)
