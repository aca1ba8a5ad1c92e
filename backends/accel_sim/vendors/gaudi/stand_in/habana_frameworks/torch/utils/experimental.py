import enum as _enum

from accel_sim.vendors.gaudi.machine import machine as _machine


class synDeviceType(_enum.IntEnum):
    synDeviceGaudi = _enum.auto()
    synDeviceGaudi2 = _enum.auto()
    synDeviceGaudi3 = _enum.auto()


def _get_device_type() -> int:
    return synDeviceType[f"synDevice{_machine.chip.product.capitalize()}"]


def _is_fp16_supported() -> bool:
    return not _machine.has("float16")
