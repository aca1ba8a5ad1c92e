"""Fused ops. They are written in ordinary ops, so autograd and the rules of the device apply to them."""
