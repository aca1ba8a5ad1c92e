from accel_backends.cpu.backend import Cpu

__all__ = ["Cpu"]
