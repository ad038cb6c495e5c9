"""Linear algebra on one thread, for loops of small operations.

NumPy and SciPy each bring a pool of threads that spin while they wait. Taking turns between the
two, or sharing the cores with another process, can then take ten times as long as one thread.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_pools = cache(ThreadpoolController)  # Finding them takes milliseconds.
_lock, _restorer, _users = Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit holds for the whole process, so the last thread to leave restores the old one."""
    global _users
    with _lock:
        if not _users:
            _restorer.enter_context(_pools().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restorer.close()
