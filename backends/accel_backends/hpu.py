"""The path under which earlier releases pickled this backend."""

from accel_backends.gaudi import Gaudi as Gaudi
