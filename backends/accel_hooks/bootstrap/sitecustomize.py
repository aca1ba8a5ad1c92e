"""Does the work of accel's .pth files where Python does not read them, as after ``pip install --target``.

``accel run`` puts this folder first on PYTHONPATH, and Python imports ``sitecustomize`` when it starts.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    installation = os.path.dirname(os.path.dirname(folder))
    if installation not in sys.path:  # The parent may have found it through its working directory.
        sys.path.append(installation)

    from accel_hooks import startup

    startup.start_redirection()
    startup.start_simulator()

    # This file hides any sitecustomize that the environment has of its own.
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


_start()
