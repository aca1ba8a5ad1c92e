"""The process behind ``support.forked_jobs``. Its arguments are the ranks' code, and each job's variables as JSON."""

import contextlib
import io
import json
import multiprocessing
import os
import signal
import socket
import sys
import time

import torch.distributed  # noqa: F401  Imported once, for all the forks.

_SECONDS = 60


def run_rank(code, variables, channel):
    os.environ.update(variables)
    if "HOST" in variables:
        socket.gethostname = lambda: variables["HOST"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(code, {})
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
    channel.send(output.getvalue().strip())
    signal.pause()  # The other ranks may still need this one's sockets.


def run_job(code, ranks):
    context, channels = multiprocessing.get_context("fork"), []
    with contextlib.ExitStack() as stack:
        for variables in ranks:
            ours, theirs = context.Pipe()
            process = context.Process(target=run_rank, args=(code, variables, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            channels.append(ours)
        deadline = time.monotonic() + _SECONDS
        return [channel.recv() if channel.poll(max(deadline - time.monotonic(), 0)) else "hung" for channel in channels]


if __name__ == "__main__":
    print(json.dumps({name: run_job(sys.argv[1], ranks) for name, ranks in json.loads(sys.argv[2]).items()}))
