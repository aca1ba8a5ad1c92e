from accel_sim.vendors.gaudi.machine import machine as _machine


def is_lazy() -> bool:
    return _machine.lazy
