"""Former module paths. A pickle names each function and class by the module that held it when it was saved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "accel.compiled": "accel.device.compiled",
    "accel.distributed.reduce": "accel.sharding.collectives",
    "accel.metrics": "accel.training.loss_logger",
    "accel.port": "accel.tools",
    "accel.port.run": "accel.tools.run",
    "accel.port.run.cards": "accel.tools.run.cards",
    "accel.port.run.streams": "accel_backends.cpu.streams",
    "accel.port.run.tensors": "accel.tools.run.tensors",
    "accel.ranks": "accel.launch.ranks",
    "accel.runtime": "accel.device.runtime",
    "accel.seeding": "accel.device.seeding",
    "accel.sharding.view": "accel.sharding.handle",
}


class _Forwarder:
    """Imports a former path as an empty package that looks its names up in the present module."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cls, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__getattr__"] = importlib.import_module(_MOVED[module.__name__]).__getattribute__


def install() -> None:
    sys.meta_path.append(_Forwarder)
