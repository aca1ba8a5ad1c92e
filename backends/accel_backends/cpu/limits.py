"""What a script written for cards meets on the CPU. Tried on the CPU, with torch 2.13. Paths are in torch."""

from accel_backends.limits import Limit, Limits, Refused, Silent, Unsupported

_AUTOCAST = "`aten/src/ATen/autocast_mode.cpp`"
_GLOO = "`torch/csrc/distributed/c10d/ProcessGroupGloo.cpp`"

LIMITS: Limits = {
    Limit.CARD_NUMBER: Refused(source="`torch/csrc/utils/python_arg_parser.h`"),
    Limit.PIN_MEMORY: Refused(source="`aten/src/ATen/native/Memory.cpp`"),
    Limit.AUTOCAST_DEFAULT: Silent("uses bfloat16, not float16", source=_AUTOCAST),
    Limit.AUTOCAST_SOFTMAX: Silent("runs in low precision", source=_AUTOCAST),
    Limit.AUTOCAST_EXP: Silent("runs in low precision", source=_AUTOCAST),
    Limit.AUTOCAST_NORM: Silent("runs in low precision", source=_AUTOCAST),
    Limit.DDP_DEVICE_IDS: Refused(error="ValueError", source="`torch/nn/parallel/distributed.py`"),
    Limit.REDUCE_AVG: Unsupported(source=_GLOO, unconfirmed="recent releases of gloo have it for some collectives"),
}
