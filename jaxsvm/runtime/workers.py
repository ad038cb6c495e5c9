"""Work that is shared among threads, which stop when their caller gives up.

`on_all_cores` is the one mechanism. `in_shares` gives it the parts of a range, and `side_by_side`
gives it whole fits, which may have a deadline.

NumPy and SciPy each bring a pool of BLAS threads that spin while they wait. Taking turns between
the two, or sharing the cores with other work, can then take ten times as long as one thread. So
loops of small steps run under `one_blas_thread`.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from math import inf
from threading import Event, Lock
from typing import TypeVar

import jax
from threadpoolctl import ThreadpoolController

from jaxsvm.runtime.arrays import pieces
from jaxsvm.runtime.settings import enable_x64

THREADS = 4  # The threads for whole fits. More would only wait for the interpreter.
_MOST_THREADS = 16  # The limit for work that runs almost entirely outside the interpreter.
_HANDOVER = 2e5  # The nanoseconds of work that are worth handing to another thread.

Item = TypeVar("Item")
Result = TypeVar("Result")

_abandoned: ContextVar[tuple[Event, ...]] = ContextVar("abandoned", default=())


class OutOfTime(Exception):
    pass


def stop_if_abandoned() -> None:
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError


def cores() -> int:
    """Count the threads that may run at once: one per usable core, within the caller's limit."""
    affinity = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return int(min(_cpu_count(affinity), thread_limit(), _MOST_THREADS))


@cache
def _cpu_count(affinity: frozenset[int] | None) -> int:
    """Count the usable cores. It is cached, since joblib reads a container's quota from files."""
    from joblib import cpu_count  # The import is local, since joblib is slow to import.

    return cpu_count()


def on_all_cores(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    devices: Sequence[jax.Device] | None = None,
    threads: int = _MOST_THREADS,
) -> list[Result]:
    """Return work(item) for each item. The calling thread takes any that no other has begun.

    The items go to the `devices` in turn, and there is at least a thread for each device.
    """
    devices = devices or [jax.default_device.value]

    def run(k: int) -> Result:
        with jax.default_device(devices[k % len(devices)]):
            return work(items[k])

    helpers = max(min(threads, cores()), len(set(devices))) - 1 if len(items) > 1 else 0
    if not helpers:
        return list(map(run, range(len(items))))
    with _offered(_pool(os.getpid(), helpers), run, range(1, len(items))) as futures:
        own = {k: run(k) for k in range(len(items)) if k not in futures or futures[k].cancel()}
        return [own[k] if k in own else _result(futures[k]) for k in range(len(items))]


def in_shares(
    work: Callable[[slice], Result], n: int, cost: float, multiple: int = 1
) -> list[Result]:
    """Return work(part) for consecutive slices of n items, on as many cores as are worthwhile.

    `cost` is the nanoseconds for one item. Each slice starts at a multiple of `multiple`.
    """
    if (repaid := n * cost / _HANDOVER) < 2:
        return [work(slice(0, n))] if n else []
    size = multiple * pieces(n, multiple * int(min(repaid, cores())))
    with one_blas_thread() if size < n else nullcontext():
        return on_all_cores(work, [slice(k, min(k + size, n)) for k in range(0, n, size)])


def side_by_side(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int = THREADS,
    deadline: float = inf,
    devices: Sequence[jax.Device] = (),
) -> list[Result]:
    """Return work(item) for each item, with x64 on, or raise `OutOfTime` at the deadline.

    The deadline is on the clock of `time.monotonic`. An item's device depends only on its position,
    so a second call compiles nothing.
    """
    devices = devices or [jax.default_device.value]

    def run(item: Item) -> Result:
        stop_if_abandoned()
        with enable_x64(True):
            return work(item)

    def run_all(_: int) -> list[Result]:
        # If threads share a device, the first item runs alone, so that only one thread compiles.
        alone, spread = int(len(devices) == 1), partial(on_all_cores, run, devices=devices)
        return spread(items[:alone]) + spread(items[alone:], threads=threads)

    # Compiling cannot be interrupted, so with a deadline another thread works while this one waits.
    with _offered(ThreadPoolExecutor(1), run_all, range(deadline < inf)) as futures:
        return _result(futures[0], deadline) if futures else run_all(0)


@cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """Return a pool that nested calls share, which bounds their threads. A fork gets its own."""
    return ThreadPoolExecutor(size)


@contextmanager
def _offered(
    pool: ThreadPoolExecutor, run: Callable[[int], Result], numbers: range
) -> Iterator[dict[int, Future[Result]]]:
    """Submit run(k) for each number, and yield the futures. All are abandoned on exit."""
    abandoned, futures = Event(), {}

    def elsewhere(k: int) -> Result:
        _abandoned.set((*_abandoned.get(), abandoned))
        return run(k)

    try:
        with suppress(RuntimeError):  # Once the main thread has ended, a pool accepts nothing.
            for k in numbers:
                futures[k] = pool.submit(copy_context().run, elsewhere, k)
        yield futures
    finally:
        abandoned.set()
        for future in futures.values():
            future.cancel()


def _result(future: Future[Result], deadline: float = inf) -> Result:
    """Wait for the result in short spells, since not every interrupt wakes a blocked thread."""
    while not wait([future], timeout=0.1).done:
        if time.monotonic() > deadline:
            raise OutOfTime
    return future.result()


_limiting = Lock()  # The thread that has limited BLAS holds this.
_limit_before: float | None = None


@cache
def _pools() -> ThreadpoolController:
    """Find BLAS's thread pools once, as that is slow. Apple's BLAS has none, so use OpenMP's."""
    pools = ThreadpoolController()
    return pools.select(user_api="blas") or pools


def thread_limit() -> float:
    """Return the limit from `threadpool_limits`, an outer `n_jobs` or `OMP_NUM_THREADS`, if any."""
    counts = (pool.num_threads or inf for pool in _pools().lib_controllers)
    return max(min(counts, default=inf), _limit_before or 1)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, unless a fit in this or another thread already has.

    The limit may hold for the whole process, but only the thread that set it can lift it. A second
    thread leaves it alone, since it would record 1 as the count to restore.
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
