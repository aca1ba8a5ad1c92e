"""``accel check``: finding, and rewriting, code that is tied to one vendor. Nothing here imports torch."""
