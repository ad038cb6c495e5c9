"""Whether JAX can run in this process. Its threads do not survive a fork, so a call would hang."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from jaxsvm.runtime import IMPORTER

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags that proc_pid_stat(5) lists.


def forked() -> bool:
    """Whether this process is a fork of one in which any code had started JAX.

    Only Linux shows whose the threads are. Elsewhere a fork that started JAX itself, before it
    first used this package, counts too.
    """
    return _has_lost_threads(os.getpid())


@cache
def _has_lost_threads(process: int) -> bool:
    return _is_fork(process) and _backend_has_started() and not _has_xla_threads()


def _is_fork(process: int) -> bool:
    """Linux also knows of a fork that came before this package was imported."""
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            return True
    return process != IMPORTER


def _backend_has_started() -> bool:
    """JAX has no public way to ask, but it refuses to change this setting after the start."""
    name = "jax_num_cpu_devices"
    count = getattr(jax.config, name)
    try:
        jax.config.update(name, count - 1)  # Every negative count stands for the default.
    except RuntimeError:
        return True
    jax.config.update(name, count)
    return False


def _has_xla_threads() -> bool:
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread may have ended.
            if name.read_bytes().startswith(b"tf_"):
                return True
    return False
