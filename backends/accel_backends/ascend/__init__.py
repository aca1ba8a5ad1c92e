from accel_backends.ascend.backend import Ascend

__all__ = ["Ascend"]
