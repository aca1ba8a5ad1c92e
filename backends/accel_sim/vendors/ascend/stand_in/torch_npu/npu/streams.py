from accel_sim.core.device.streams import *  # noqa: F403
