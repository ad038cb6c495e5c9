"""Telling the user how a fit is going, and how it ended."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from jaxsvm.dual.bursts import Progress
from jaxsvm.dual.problem import Solution, Status


@contextmanager
def progress_bar(verbose: int) -> Iterator[Progress | None]:
    if not verbose:
        yield None
        return
    with tqdm(desc="Fitting", unit=" steps") as bar:

        def show(steps: int, gap: float) -> None:
            bar.set_postfix(gap=f"{gap:.2g}", refresh=False)
            bar.update(steps - bar.n)

        yield show


def raise_if_failed(solution: Solution) -> None:
    if np.any(solution.status == Status.INFEASIBLE):
        raise ValueError(
            "The classes are not separable with this kernel, so there is no hard margin. "
            "Use a finite C."
        )
    if np.any(solution.status == Status.NON_FINITE):
        raise ValueError(
            "The kernel gave NaN or infinity. Scale X, for example with StandardScaler, "
            "and check the kernel's parameters."
        )


def warn_of_gap(gap: float, tol: float, steps: int, max_steps: int, stacklevel: int) -> None:
    if steps >= max_steps:
        cause, remedy = f"it reached its limit of {max_steps:,} steps", "raise max_iter"
    else:
        cause, remedy = "rounding errors are as large as that", "raise tol"
    warnings.warn(
        f"The solver stopped with a gap of {gap:.3g}, above tol={tol:g}: {cause}. "
        f"Try scaling X (for example with StandardScaler), lower C, or {remedy}.",
        ConvergenceWarning,
        stacklevel=stacklevel,
    )
