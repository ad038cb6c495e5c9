"""Solves side by side in threads, which stop when their caller gives up."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from math import inf
from threading import Event
from typing import TypeVar

import jax

THREADS = 4  # more would only wait for the interpreter

Item = TypeVar("Item")
Result = TypeVar("Result")

_abandoned: ContextVar[tuple[Event, ...]] = ContextVar("abandoned", default=())


class OutOfTime(Exception):
    pass


def stop_if_abandoned() -> None:
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError


def side_by_side(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int = THREADS,
    deadline: float = inf,
) -> list[Result]:
    """work(item) for each item, with x64 on. The deadline is on the clock of `time.monotonic`."""
    abandoned, device = Event(), jax.default_device.value

    def run(item: Item) -> Result:
        _abandoned.set((*_abandoned.get(), abandoned))
        with jax.enable_x64(True), jax.default_device(device):
            return work(item)

    def start(item: Item) -> Future[Result]:
        return pool.submit(copy_context().run, run, item)

    def result(future: Future[Result]) -> Result:
        """Waits in short spells, since not every interrupt wakes a thread that waits for good."""
        while not wait([future], timeout=0.1).done:
            if time.monotonic() > deadline:
                raise OutOfTime
        return future.result()

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, threads))
    try:
        # The first goes alone, so that only one thread compiles.
        first = result(start(items[0]))
        return [first, *map(result, [start(item) for item in items[1:]])]
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
