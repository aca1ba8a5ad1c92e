"""How the calls that touch a whole model grow from 500 to 5,000 FSDP2 parameters, in ten times as many groups."""

import tempfile
from collections.abc import Callable

from harness import finish, medians, milliseconds, report
from torch import nn
from torch.distributed.fsdp import fully_shard

import accel


def calls(blocks: int, folder: str) -> dict[str, Callable[[], object]]:
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))) for _ in range(blocks)))
    for module in (*model, model):
        fully_shard(module)
    ema, normal = accel.EMA(model), accel.nn.init_method_normal(0.02)

    def applied() -> None:
        with ema.applied():
            pass

    return {
        "applied": applied,
        "copy_to": lambda: ema.copy_to(model),
        "save": lambda: accel.save(dict(model.named_parameters()), f"{folder}/{blocks}.pt"),
        "EMA.save": lambda: ema.save(f"{folder}/{blocks}"),
        "init_model": lambda: accel.nn.init_model(model, normal),
    }


accel.init_distributed(force=True)
with tempfile.TemporaryDirectory() as folder:
    small, large = calls(50, folder), calls(500, folder)
    for name in small:
        times = medians({"500": small[name], "5,000": large[name]}, 9)
        report(f"{name}, 5,000 / 500 parameters", times["5,000"] / times["500"], at_most=12, detail=milliseconds(times))
finish()
