"""How many threads the caller allows, and linear algebra on one thread for loops of small steps.

NumPy and SciPy each bring a pool of BLAS threads that spin while they wait. Taking turns between
the two, or sharing the cores with another process, can then take ten times as long as one thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from threading import Lock

from threadpoolctl import ThreadpoolController

_limiting = Lock()  # The thread that has limited BLAS holds this.
_limit_before: float | None = None


@cache
def _pools() -> ThreadpoolController:
    """Finding the pools takes milliseconds. Apple's BLAS has none, so OpenMP's stand in for it."""
    pools = ThreadpoolController()
    return pools.select(user_api="blas") or pools


def thread_limit() -> float:
    """The limit from `threadpool_limits`, an outer `n_jobs` or `OMP_NUM_THREADS`, if any."""
    counts = (pool.num_threads or inf for pool in _pools().lib_controllers)
    return max(min(counts, default=inf), _limit_before or 1)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, unless a fit in this or another thread already has.

    The limit may hold for the whole process, but only the thread that set it can lift it. A second
    thread leaves it alone, since it would take one thread for the count to restore.
    """
    global _limit_before
    if not _limiting.acquire(blocking=False):
        yield
        return
    try:
        _limit_before = thread_limit()
        with _pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        _limit_before = None
        _limiting.release()
