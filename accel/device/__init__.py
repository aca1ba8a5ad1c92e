"""This process's backend and device, with its precision, memory and random state."""

from accel.device.binding import (
    device_count,
    device_name,
    get_backend,
    get_device,
    hardware_name,
    set_device,
    to_device,
)

__all__ = ["device_count", "device_name", "get_backend", "get_device", "hardware_name", "set_device", "to_device"]
