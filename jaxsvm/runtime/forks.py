"""Detection of a forked process, where JAX has lost its threads and a call would hang."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from jaxsvm.runtime import IMPORTER

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags that proc_pid_stat(5) lists.


def forked() -> bool:
    """Tell whether this process is a fork of one in which any code had started JAX.

    Only Linux shows whether XLA's threads are alive. Elsewhere, a fork also counts if it started
    JAX itself before it first used this package.
    """
    return _has_lost_threads(os.getpid())


def refuse_if_forked() -> None:
    """Raise where JAX cannot run. Every way into the package that leads to JAX calls this."""
    if forked():
        raise RuntimeError(
            "This process was forked from one that had already run JAX, whose threads do not "
            "survive a fork, so this call would hang. Fit or load the model after the fork, or "
            "start workers with the 'spawn' or 'forkserver' method. With a built-in vector kernel, "
            "every estimator can still predict here, and SVC and its kin can fit."
        )


@cache
def _has_lost_threads(process: int) -> bool:
    return _is_fork(process) and _backend_has_started() and not _has_xla_threads()


def _is_fork(process: int) -> bool:
    """Tell whether this process is a fork. Linux also shows a fork from before the import."""
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            return True
    return process != IMPORTER


def _backend_has_started() -> bool:
    """Tell whether JAX has started. It has no public query, but then it locks this setting."""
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
