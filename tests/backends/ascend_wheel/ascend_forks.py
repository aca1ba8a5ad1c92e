"""Many fresh processes for the price of one ``import torch``: each job runs in a fork made before any device call."""

import importlib
import json
import os
import signal
import sys
import traceback
import warnings

from support import finish, start

_MARKER = "\nresult:"
_JOB_SECONDS = 90


def run_jobs(module, jobs, **variables):
    """Run ``jobs``, which maps a label to (name of a function in ``module``, its process's own variables)."""
    command = [sys.executable, "-m", __name__, module, json.dumps(jobs)]
    return Results(finish(start(command, **variables)))


class Results:
    """What each job returned. A job that failed fails only the tests that ask for it."""

    def __init__(self, process):
        self._stderr = process.stderr
        self._found = dict(json.loads(part.splitlines()[0]) for part in process.stdout.split(_MARKER)[1:])

    def __getitem__(self, label):
        assert label in self._found, f"the job {label!r} failed:\n{self._stderr}"
        return self._found[label]


def fork(function):
    """Call ``function`` in a fork, and return its JSON-ready result, or None if it failed."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python objects to forking beside BLAS's idle threads.
        child = os.fork()
    if child == 0:
        try:
            signal.alarm(_JOB_SECONDS)
            with open(writer, "w") as pipe:
                pipe.write(json.dumps(function()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(f"a fork ended with status {status}", file=sys.stderr, flush=True)
    return json.loads(answer) if answer else None


def main(module, jobs):
    import torch  # noqa: F401

    functions = importlib.import_module(module)
    for label, (name, variables) in jobs.items():

        def job(name=name, variables=variables):
            os.environ.update({variable: str(value) for variable, value in variables.items()})
            return getattr(functions, name)()

        print(f"job {label}", file=sys.stderr, flush=True)
        if (result := fork(job)) is not None:
            print(_MARKER + json.dumps([label, result]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
