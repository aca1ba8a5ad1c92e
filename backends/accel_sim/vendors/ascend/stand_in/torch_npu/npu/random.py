from accel_sim.core.device.random import *  # noqa: F403
