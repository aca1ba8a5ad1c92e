"""Huawei Ascend, with torch-npu 2.13. Needs no torch.

Paths in this folder's comments are in Ascend/pytorch, under ``torch_npu/``.
"Wheel" means observed with the real wheel over stand-in CANN libraries.
"""

import os

from accel_sim.core.vendor import Chip, Vendor
from accel_sim.vendors.ascend.limits import LIMITS

VENDOR = Vendor(
    title="Ascend",
    device_type="npu",
    collectives="hccl",
    package="torch_npu",
    chips={"ascend910b": Chip("Ascend910B3", 64), "ascend910a": Chip("Ascend910A", 32)},
    limits=LIMITS,
    stand_in=os.path.join(os.path.dirname(__file__), "stand_in"),
    mask_variable="ASCEND_RT_VISIBLE_DEVICES",
)
