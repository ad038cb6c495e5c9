"""Gradient descent where each evaluation is costly, and may fail."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

LEARNING_RATE = 1.0  # in log units: a step multiplies a parameter by about e
_PATIENCE, _WORTHWHILE = 4, 2e-3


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
    point: Any  # to evaluate next
    best: Any
    best_loss: Array
    idle: Array  # evaluations since the last worthwhile one
    opt_state: Any

    @property
    def going(self) -> Array:
        return self.idle < _PATIENCE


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
        state = step(state, value, gradient, loss, limits, optimizer)
        return state, history.at[n].set(value), n + 1

    state, history, n = lax.while_loop(
        lambda carry: carry[0].going & (carry[2] < max_evaluations),
        evaluate,
        (begin(params, limits, optimizer), jnp.full(max_evaluations, jnp.nan), jnp.array(0)),
    )
    return Descent(state.best, jnp.nanmin(history), history, n)


def default_optimizer(rate: float = LEARNING_RATE) -> optax.GradientTransformation:
    """Adam with short memories, whose steps do not depend on the scale of the loss.

    The surface is only piecewise smooth, and line searches give up on it.
    """
    return optax.adam(optax.exponential_decay(rate, 1, 0.92), b1=0.5, b2=0.7, eps=1e-12)


def begin(point: Any, limits: tuple[Any, ...], optimizer: optax.GradientTransformation) -> State:
    point = _within(point, limits)
    return State(point, point, jnp.array(jnp.inf), jnp.array(0), optimizer.init(point))


def step(
    state: State,
    value: Array,
    gradient: Any,
    loss: Callable[[Any], Array],
    limits: tuple[Any, ...],
    optimizer: optax.GradientTransformation,
) -> State:
    """The state after an evaluation of its point. Only a line search calls `loss`."""
    best = optax.tree.where(value < state.best_loss, state.point, state.best)

    def advance() -> tuple[Any, Any]:
        extras = dict(value=value, grad=gradient, value_fn=lambda p: loss(_within(p, limits)))
        update = optax.with_extra_args_support(optimizer).update
        moves, opt_state = update(gradient, state.opt_state, state.point, **extras)
        return _within(optax.apply_updates(state.point, moves), limits), opt_state

    def retreat() -> tuple[Any, Any]:
        return jax.tree.map(lambda a, b: (a + b) / 2, state.point, best), state.opt_state

    usable = jnp.isfinite(value + optax.tree.sum(gradient))
    point, opt_state = lax.cond(usable, advance, retreat)
    worthwhile = value + _WORTHWHILE * abs(value) < state.best_loss
    idle = jnp.where(worthwhile, 0, state.idle + 1)
    return State(point, best, jnp.fmin(value, state.best_loss), idle, opt_state)


def _within(point: Any, limits: tuple[Any, ...]) -> Any:
    """Clipped, with the whole gradient kept on the bound itself, where `jnp.clip` halves it."""

    def clip(x: Array, low: Any, high: Any) -> Array:
        return jnp.where(x < low, low, jnp.where(x > high, high, x)).astype(x.dtype)

    return jax.tree.map(clip, point, *limits)
