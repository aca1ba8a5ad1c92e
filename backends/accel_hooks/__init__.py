"""What Python, torch and pytest load by themselves once accel is installed. This package has no public names.

It runs in other people's processes, so it imports the rest of accel only for a process that asks for it. Even a bare
``import accel`` would hide a project's own ``accel.py``.

PYTEST_DONT_REWRITE: this may be imported before pytest starts, and pytest would warn about that.
"""
