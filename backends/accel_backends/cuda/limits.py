"""What CUDA refuses although the CPU accepts it. Read from torch's source; nothing was tried on a card."""

from accel_backends.limits import Limit, Limits, Refused
from accel_backends.torch_limits import TORCH_LIMITS

_DEVICE_CHECK = "`aten/src/ATen/TensorIterator.cpp`"
_NCCL = "`torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp`"

LIMITS: Limits = {
    **TORCH_LIMITS,
    Limit.HOST_OPERAND: Refused(source=_DEVICE_CHECK),
    Limit.TWO_CARDS: Refused(source=_DEVICE_CHECK),
    Limit.FORK: Refused("forked subprocess", source="`torch/cuda/__init__.py`"),
    Limit.OUT_OF_MEMORY: Refused(error="OutOfMemoryError", source="`c10/cuda/CUDACachingAllocator.cpp`"),
    Limit.AUTOCAST_BCE: Refused(source="`aten/src/ATen/autocast_mode.cpp`"),
    Limit.COLLECTIVE_HOST: Refused(source="`torch/csrc/distributed/c10d/ProcessGroup.hpp`"),
    Limit.RECV_ANY: Refused(source=_NCCL),
    Limit.REDUCE_BITWISE: Refused("Cannot use ReduceOp", error="ValueError", source=_NCCL),
}
