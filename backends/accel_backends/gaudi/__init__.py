from accel_backends.gaudi.backend import Gaudi

__all__ = ["Gaudi"]
