from accel_sim.core.device.memory import *  # noqa: F403
