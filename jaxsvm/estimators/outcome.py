"""Telling the user how a fit is going, and how it ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning, PositiveSpectrumWarning

from jaxsvm.dual.host import Progress
from jaxsvm.dual.problem import NoSolution, Status
from jaxsvm.kernels import (
    RBF,
    GlobalAlignment,
    Kernel,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    PoweredExponential,
    Spectrum,
    Subsequence,
    SubsetTree,
    WeisfeilerLehman,
)
from jaxsvm.runtime.callers import warn_caller
from jaxsvm.runtime.workers import stop_if_abandoned

NOT_SEPARABLE = (
    "The classes are not separable with this kernel, so there is no hard margin. Use a finite C."
)
_NON_FINITE = (
    "The kernel gave NaN or infinity. Scale X, for example with StandardScaler, and check the "
    "kernel's parameters."
)
_ROUNDING = 1e-5  # The relative error of a kernel matrix that may have been computed in float32.

_silent = ContextVar("silent", default=False)


@contextmanager
def progress_bar(verbose: int, tol: float) -> Iterator[Progress]:
    """Yield the function that a solver calls with its new steps and its gap.

    That function also raises if the fit is no longer wanted, as after Ctrl-C in a search.
    """
    if not verbose:
        yield lambda steps, gap: stop_if_abandoned()
        return
    from tqdm.auto import tqdm  # which is slow to import

    with tqdm(desc="Fitting", unit=" steps") as bar:
        highest = tol

        def show(steps: int, gap: float) -> None:
            nonlocal highest
            stop_if_abandoned()
            highest = max(highest, gap if np.isfinite(gap) else 0)
            # The total is an estimate: each halving of the gap takes about as many steps.
            done = np.log(highest / gap) / np.log(highest / tol) if tol < gap <= highest else 1
            bar.total = int((bar.n + steps) / max(done, 0.1))
            bar.set_postfix(gap=f"{gap:.2g}", refresh=False)
            bar.update(steps)

        yield show


@contextmanager
def silence() -> Iterator[None]:
    """Suppress this thread's warnings, for a caller that reads the fits' diagnostics itself."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


def is_silent() -> bool:
    return _silent.get()


def raise_if_failed(status: Any, if_infeasible: str) -> None:
    """Raise `NoSolution` if a fit failed, with the message `if_infeasible` for that status."""
    if np.any(status == Status.INFEASIBLE):
        raise NoSolution(if_infeasible)
    if np.any(status == Status.NON_FINITE):
        raise NoSolution(_NON_FINITE)


def raise_unless_finite(*results: Any) -> None:
    if not all(np.isfinite(result).all() for result in results):
        raise NoSolution(_NON_FINITE)


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    if not is_silent():
        warn_caller(message, category)


def warn_of_gap(
    gap: float,
    tol: float,
    limit: str | None,
    *,
    used: float | None = None,
    has_C: bool = True,
    quicker: str | None = None,
) -> None:
    """Warn that a fit ended above its tolerance, and suggest remedies.

    `limit` names the parameter that stopped the solver, if any did. `used` is `tol` as it was
    scaled for this problem. `quicker` names an estimator to turn to if time ran out.
    """
    goal = f"tol={tol:g}"
    if used not in (None, tol):
        goal = f"{used:.3g}, which is {goal} on the scale of this problem"
    cause = f"it reached its {limit}" if limit else "rounding errors are as large as that"
    warn(
        f"The solver stopped with a gap of {gap:.3g}, above {goal}: {cause}. "
        f"Try scaling X (for example with StandardScaler), {has_C * 'lower C, '}"
        f"or raise {limit or 'tol'}."
        + f" On many rows, {quicker} is much quicker, and gives a good model in any time."
        * (limit == "max_time" and quicker is not None)
    )


def known_definite(kernel: Kernel) -> bool:
    """Tell whether the kernel is positive semi-definite on any rows."""
    if type(kernel) is Polynomial:
        return bool(np.asarray(kernel.coef0) >= 0)
    if type(kernel) is PoweredExponential:
        return bool(np.asarray(kernel.power) <= 2)
    on_objects = Spectrum, Subsequence, SubsetTree, WeisfeilerLehman, GlobalAlignment
    return type(kernel) in (Linear, RBF, Laplacian, Matern, Periodic, *on_objects)


def warn_if_indefinite(gram: np.ndarray) -> None:
    """Warn if a sample of K is indefinite once it is centred, as a fixed Σβ allows."""
    centred = gram - gram.mean(0) - gram.mean(1, keepdims=True) + gram.mean()
    lowest = np.linalg.eigvalsh(centred + centred.T)[0] / 2
    if max(-lowest, abs(gram - gram.T).max()) > _ROUNDING * abs(gram).max():
        warn(
            "The kernel is not positive semi-definite (or not symmetric) on these rows, so the fit "
            "may be only a local optimum. Try other parameters, or another kernel such as 'rbf'.",
            PositiveSpectrumWarning,
        )
