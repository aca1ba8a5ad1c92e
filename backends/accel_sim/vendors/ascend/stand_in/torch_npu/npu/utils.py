from accel_sim.vendors.ascend.machine import machine as _machine


def is_support_inf_nan() -> bool:
    _machine.take()
    return not _machine.first_generation
