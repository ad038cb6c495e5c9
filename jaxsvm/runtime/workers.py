"""Solves side by side in threads, which stop when their caller gives up."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from math import inf
from threading import Event
from typing import TypeVar

import jax

from jaxsvm.runtime.blas import one_blas_thread

THREADS = 4  # more would only wait for the interpreter
CORES = min(os.cpu_count() or 1, 16)  # For work that is nearly all outside the interpreter.
_HANDOVER = 2e5  # Nanoseconds of work that repay giving it to another thread.

Item = TypeVar("Item")
Result = TypeVar("Result")

_abandoned: ContextVar[tuple[Event, ...]] = ContextVar("abandoned", default=())


class OutOfTime(Exception):
    pass


def stop_if_abandoned() -> None:
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError


def on_all_cores(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    devices: Sequence[jax.Device] | None = None,
) -> list[Result]:
    """work(item) for each item, on its device if any. The calling thread takes its turn too."""
    default, abandoned = jax.default_device.value, Event()

    def run(k: int) -> Result:
        with jax.default_device(devices[k] if devices else default):
            return work(items[k])

    def elsewhere(k: int) -> Result:
        _abandoned.set((*_abandoned.get(), abandoned))
        return run(k)

    pool, last = _pool(os.getpid()), len(items) - 1
    futures = [pool.submit(copy_context().run, elsewhere, k) for k in range(last)]
    try:
        own = {k: run(k) for k in range(last, -1, -1) if k == last or futures[k].cancel()}
        return [own[k] if k in own else futures[k].result() for k in range(len(items))]
    finally:
        abandoned.set()
        for future in futures:
            future.cancel()


def in_shares(
    work: Callable[[slice], Result], n: int, cost: float, multiple: int = 1
) -> list[Result]:
    """The work on consecutive parts of n items, on as many cores as their cost in ns repays."""
    size = -(-n // int(min(max(n * cost / _HANDOVER, 1), CORES)))
    size = max(size + -size % multiple, 1)
    with one_blas_thread() if size < n else nullcontext():
        return on_all_cores(work, [slice(k, min(k + size, n)) for k in range(0, n, size)])


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, and so needs a pool of its own."""
    return ThreadPoolExecutor(CORES)


def side_by_side(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int = THREADS,
    deadline: float = inf,
    devices: Sequence[jax.Device] = (),
) -> list[Result]:
    """work(item) for each item, with x64 on. The deadline is on the clock of `time.monotonic`.

    Given `devices`, the items are assigned to them in order, so a second call compiles nothing.
    """
    abandoned, devices = Event(), devices or [jax.default_device.value]

    def run(item: Item, device: jax.Device) -> Result:
        _abandoned.set((*_abandoned.get(), abandoned))
        with jax.enable_x64(True), jax.default_device(device):
            return work(item)

    def start(k: int) -> Future[Result]:
        place = k % len(devices)
        return pools[place].submit(copy_context().run, run, items[k], devices[place])

    def result(future: Future[Result]) -> Result:
        """Waits in short spells, since not every interrupt wakes a thread that waits for good."""
        while not wait([future], timeout=0.1).done:
            if time.monotonic() > deadline:
                raise OutOfTime
        return future.result()

    each = max(min(os.cpu_count() or 1, threads) // len(devices), 1)
    pools = [ThreadPoolExecutor(each) for _ in devices]
    try:
        # Where threads share a device the first item goes alone, so that only one compiles.
        first = [result(start(0))] if each > 1 else []
        return [*first, *map(result, [start(k) for k in range(len(first), len(items))])]
    finally:
        abandoned.set()
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
