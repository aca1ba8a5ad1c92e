#!/bin/sh
# The tests of real MPI launchers need Open MPI and MPICH, under Debian's names for them.
# Usage: scripts/mpi.sh [install]. It names what is missing, after installing what it can if asked to.
set -eu

missing() {
    for launcher in mpirun.openmpi mpirun.mpich; do
        command -v $launcher >/dev/null || printf '%s ' $launcher
    done
}

if [ "${1:-}" = install ] && [ -n "$(missing)" ] && command -v apt-get >/dev/null; then
    if [ "$(id -u)" = 0 ]; then as_root=; else as_root=sudo; fi
    if $as_root true; then
        $as_root apt-get update
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends mpich openmpi-bin
    fi
fi

if [ -n "$(missing)" ]; then
    echo "NOT TESTED, because they are not installed: $(missing)" >&2
    echo "On Debian and Ubuntu, \`make mpi\` installs them. It needs root or sudo." >&2
fi
