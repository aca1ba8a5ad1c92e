"""The path under which earlier releases pickled this backend."""

from accel_backends.ascend import Ascend as Ascend
