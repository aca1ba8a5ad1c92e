from accel_backends.cuda.backend import Cuda

__all__ = ["Cuda"]
