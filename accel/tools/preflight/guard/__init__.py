"""Keeping a rehearsal's invented weights off the disk, and real checkpoints as they are.

saves.py skips the libraries' saves. overlay.py sends all other work on files through view.py, which holds the rules.
leftovers.py tidies up at the end.
"""
