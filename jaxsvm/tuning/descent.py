"""Gradient descent where each evaluation is costly, and may fail.

The rules are written once, for NumPy and for JAX. `descend` repeats them in a compiled loop, and
`descend_on_host` in a Python loop, where the objective may fit estimators.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from scipy import sparse

from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.settings import standard_numerics

Optimizer: TypeAlias = optax.GradientTransformation
Limits = tuple[Any, ...]  # The lowest and the highest point.
# From a point to its loss, and a function that computes the gradient there if it is wanted.
Objective = Callable[[np.ndarray], tuple[float, Callable[[], np.ndarray]]]

LEARNING_RATE = 1.0  # In log units, so a step multiplies a parameter by about e.
STILL = -1  # In `Directions`, the group of an entry that does not move.
_PATIENCE = 4  # The descent ends after so many evaluations in a row that are not worthwhile.
_WORTHWHILE = 2e-3  # The share by which a worthwhile evaluation lowers the best loss.


class Descent(NamedTuple):
    """What `descend` returns.

    Attributes
    ----------
    params : pytree
        The best parameters that were evaluated.
    loss : Array of shape ()
        Their loss.
    history : Array of shape (max_evaluations,)
        The loss at each evaluation, and NaN after the last.
    n_evaluations : Array of shape ()
        The number of evaluations.
    """

    params: Any
    loss: Array
    history: Array
    n_evaluations: Array


class State(NamedTuple):
    """What a descent carries from one evaluation to the next."""

    point: Any  # The one to evaluate next.
    best: Any
    best_loss: Values
    idle: Values  # The evaluations since the last worthwhile one.
    opt_state: Any

    @property
    def going(self) -> Values:
        return self.idle < _PATIENCE


@standard_numerics()
def descend(
    loss: Callable[[Any], Array],
    params: Any,
    *,
    optimizer: optax.GradientTransformation | None = None,
    bounds: tuple[Any, Any] | None = None,
    max_evaluations: int = 50,
) -> Descent:
    """Minimise `loss(params)` until four evaluations in a row each gain less than 0.2%.

    Where the loss or its gradient is not finite, the descent falls back half way to the best point.
    The function composes with `jit` and `vmap`.

    Parameters
    ----------
    loss : callable
        A differentiable JAX function from `params` to one number, such as a call of `cv_loss`.
    params : pytree
        The starting point, as any pytree of numbers. They are moved without a transformation, so
        pass the logarithms of positive ones, as `kernels.unconstrain` gives.
    optimizer : optax.GradientTransformation, default=None
        The optimiser. The default is Adam, whose first steps are about 1 in each parameter and then
        decay.
    bounds : tuple, default=None
        The pair (lowest, highest), each a number or a pytree like `params`.
    max_evaluations : int, default=50
        The limit on evaluations of the loss, which is static. It does not count those of an
        optimiser's own line search.

    Returns
    -------
    result : Descent
        A named tuple of the best `params`, their `loss`, the `history` of losses, and
        `n_evaluations`. The history is NaN after the last evaluation.

    References
    ----------
    - Kingma and Ba (2015). Adam: a method for stochastic optimization. International Conference on
      Learning Representations.

    Examples
    --------
    >>> round(float(descend(lambda x: 1 + (x - 3) ** 2, 0.0).params))
    3
    """
    if max_evaluations < 1:
        raise ValueError(f"max_evaluations must be at least 1, got {max_evaluations}.")
    optimizer = optimizer or default_optimizer()
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, float)), params)
    limits = tuple(jax.tree.broadcast(end, params) for end in bounds or (-jnp.inf, jnp.inf))

    def evaluate(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, history, n = carry
        value, gradient = jax.value_and_grad(loss)(state.point)
        state = _moved(_judged(state, value), value, gradient, loss, limits, optimizer)
        return state, history.at[n].set(value), n + 1

    state, history, n = lax.while_loop(
        lambda carry: carry[0].going & (carry[2] < max_evaluations),
        evaluate,
        (_begun(params, limits, optimizer), jnp.full(max_evaluations, jnp.nan), jnp.array(0)),
    )
    return Descent(state.best, jnp.nanmin(history), history, n)


def descend_on_host(
    objective: Objective,
    start: np.ndarray,
    limits: Limits,
    optimizer: Optimizer,
    allowed: Callable[[], bool],
) -> np.ndarray:
    """Evaluate `start`, descend while further evaluations are `allowed`, and return the best."""

    def evaluated(point: Array) -> tuple[Array, np.ndarray]:
        with jax.disable_jit(False):
            value, gradient = objective(np.asarray(point)) if allowed() else (np.nan, None)
            return jnp.asarray(np.array(value)), gradient() if gradient else 0 * start

    # Only a line search calls this. With `jit` disabled, it does so at known points.
    loss = jax.custom_jvp(lambda point: evaluated(point)[0])

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = evaluated(*primals)
        return value, gradient @ tangents[0]

    state = _begun(start, limits, optimizer)
    while True:
        value, gradient = objective(np.asarray(state.point))
        state = _judged(state, np.array(value))
        if not (state.going and allowed()):
            return np.asarray(state.best)
        slopes = gradient()
        with jax.disable_jit():
            state = _moved(state, np.array(value), slopes, loss, limits, optimizer)
        if not allowed():
            return np.asarray(state.best)


def default_optimizer(rate: float = LEARNING_RATE) -> Optimizer:
    """Build Adam with short memories, whose steps do not depend on the scale of the loss.

    The surface is only piecewise smooth, and line searches give up on it.
    """
    return adam(lambda count: rate * 0.92**count, b1=0.5, b2=0.7, eps=1e-12)


def adam(rate: Callable[[Values], Values], b1: float, b2: float, eps: float) -> Optimizer:
    """Build `optax.adam` from plain arithmetic, so that on NumPy arrays it compiles nothing."""

    def init(point: Any) -> Any:
        zeros = jax.tree.map(lambda leaf: 0 * leaf, point)
        return 0, zeros, zeros

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count, means, squares = state
        means = jax.tree.map(lambda old, new: b1 * old + (1 - b1) * new, means, gradient)
        squares = jax.tree.map(lambda old, new: b2 * old + (1 - b2) * new**2, squares, gradient)

        def move(mean: Values, square: Values) -> Values:
            size = (square / (1 - b2 ** (count + 1))) ** 0.5 + eps
            return -rate(count) * mean / (1 - b1 ** (count + 1)) / size

        return jax.tree.map(move, means, squares), (count + 1, means, squares)

    return Optimizer(init, update)


def _begun(point: Any, limits: Limits, optimizer: Optimizer) -> State:
    point = _within(point, limits)
    return State(point, point, np.inf, 0, optimizer.init(point))


def _judged(state: State, value: Values) -> State:
    """Record the loss at the state's point."""
    xp, better = namespace(value), value < state.best_loss
    best = jax.tree.map(lambda new, old: xp.where(better, new, old), state.point, state.best)
    worthwhile = value + _WORTHWHILE * abs(value) < state.best_loss
    idle = xp.where(worthwhile, 0, state.idle + 1)
    return state._replace(best=best, best_loss=xp.fmin(value, state.best_loss), idle=idle)


def _moved(
    state: State,
    value: Values,
    gradient: Any,
    loss: Callable[[Any], Array],
    limits: Limits,
    optimizer: Optimizer,
) -> State:
    """Take a step, or fall back if the loss or its gradient is not finite.

    Only a line search calls `loss`.
    """

    def advance() -> tuple[Any, Any]:
        extras = dict(value=value, grad=gradient, value_fn=lambda p: loss(_within(p, limits)))
        update = optax.with_extra_args_support(optimizer).update
        moves, opt_state = update(gradient, state.opt_state, state.point, **extras)
        point = jax.tree.map(lambda x, move: (x + move).astype(x.dtype), state.point, moves)
        return _within(point, limits), opt_state

    def retreat() -> tuple[Any, Any]:
        return jax.tree.map(lambda a, b: (a + b) / 2, state.point, state.best), state.opt_state

    total = value + sum(leaf.sum() for leaf in jax.tree.leaves(gradient))
    point, opt_state = lax.cond(namespace(total).isfinite(total), advance, retreat)
    return state._replace(point=point, opt_state=opt_state)


def _within(point: Any, limits: Limits) -> Any:
    """Clip a point. On the bound itself the whole gradient is kept, which `jnp.clip` halves."""

    def clip(x: Values, low: Any, high: Any) -> Values:
        xp = namespace(x)
        return xp.where(x < low, low, xp.where(x > high, high, x)).astype(x.dtype)

    return jax.tree.map(clip, point, *limits)


@dataclass(frozen=True)
class Directions:
    """The directions in which a descent may move a point, so that some entries move as one.

    The point moves by `matrix` @ shifts. Adding two sets of directions joins them.
    """

    matrix: sparse.csc_array
    penalised: np.ndarray  # A mask of the shifts that a prior holds near 0.

    @classmethod
    def of(cls, groups: np.ndarray, pace: float = 1, penalised: bool = False) -> Self:
        """Make a shift for each distinct group. A unit of it moves those entries by `pace`."""
        entries = np.flatnonzero(groups != STILL)
        distinct, columns = np.unique(groups[entries], return_inverse=True)
        parts = np.full(len(entries), float(pace)), (entries, columns)
        matrix = sparse.csc_array(parts, (len(groups), len(distinct)))
        return cls(matrix, np.full(len(distinct), penalised))

    def __add__(self, other: Self) -> Self:
        matrix = sparse.hstack([self.matrix, other.matrix], format="csc")
        return type(self)(matrix, np.r_[self.penalised, other.penalised])

    def __len__(self) -> int:
        return len(self.penalised)

    def limits(self, origin: np.ndarray, limits: Limits) -> Limits:
        """Find the shifts at which every entry that they move has reached its limit."""
        entries, paces, starts = self.matrix.indices, self.matrix.data, self.matrix.indptr[:-1]
        low, high = ((end - origin)[entries] / paces for end in limits)
        return np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)

    def descend(
        self,
        objective: Objective,
        origin: np.ndarray,
        limits: Limits,
        optimizer: Optimizer,
        allowed: Callable[[], bool],
    ) -> np.ndarray:
        """Run `descend_on_host` along these directions."""
        if not len(self):
            return origin

        def point(shifts: np.ndarray) -> np.ndarray:
            return (origin + self.matrix @ shifts).clip(*limits)

        def of_shifts(shifts: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
            loss, gradient = objective(point(shifts))
            return loss, lambda: gradient() @ self.matrix

        start, reach = np.zeros(len(self)), self.limits(origin, limits)
        return point(descend_on_host(of_shifts, start, reach, optimizer, allowed))
