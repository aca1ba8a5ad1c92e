"""``accel selftest``. The command's own process imports no torch, so that its children can each have the card."""
