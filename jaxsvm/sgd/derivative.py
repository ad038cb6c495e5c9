"""The derivative of a primal fit, from the optimality conditions at the optimum that it nears.

Unrolled steps do not see a kink move, so their derivative would be wrong. For a loss with kinks the
optimum is that of the dual QP. For a smooth one, Newton's method finds it from the trained weights.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxsvm.kernels import Linear
from jaxsvm.kernels.subclassing import Closure
from jaxsvm.linear.terms import Loss
from jaxsvm.machines.svc import fit_svc
from jaxsvm.machines.svr import fit_svr
from jaxsvm.runtime.arrays import matmul
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.settings import standard_numerics
from jaxsvm.sgd.losses import AnyLoss, OtherLoss

_NEWTON_STEPS = 8
_SETTLED = 1e-4  # The most that a further step may promise, as a share of the objective.

Optimum = tuple[Array, Array, Array]  # w, b and the objective.


class Arguments(NamedTuple):
    """Those of a fit that may be differentiated."""

    X: Array
    y: Array
    C: Array
    epsilon: Array
    weights: Array
    closure: Closure | None  # The values that a user's loss reads from outside.


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def with_derivative(
    loss: AnyLoss, mesh: Mesh | None, finishes: bool, trained: Optimum, given: Arguments
) -> Optimum:
    """Return `trained`, with the derivative of the optimum. A plain call computes nothing.

    If it `finishes`, a derivative of a loss with kinks also comes with the optimum's own w and b.
    """
    return trained


@with_derivative.defjvp
def _(
    loss: AnyLoss, mesh: Mesh | None, finishes: bool, primals: Any, tangents: Any
) -> tuple[Optimum, Optimum]:
    trained, given = primals
    if isinstance(loss, Loss):
        optimum = partial(_by_dual, loss, mesh)
    else:
        optimum = partial(_by_newton, loss, lax.stop_gradient(jnp.append(*trained[:2])))
    found, slopes = jax.jvp(optimum, (given,), tangents[1:])
    trained = with_derivative(loss, mesh, finishes, *primals)
    if finishes and isinstance(loss, Loss):
        trained = found[0], found[1], trained[2]
    return trained, slopes


def _by_dual(loss: Loss, mesh: Mesh | None, given: Arguments) -> Optimum:
    X, y, C, epsilon, weights, _ = given
    fit: Any = partial(fit_svr, epsilon=epsilon) if loss.regression else fit_svc
    machine = fit(Linear(), X, y, C=C, sample_weight=weights, mesh=mesh)
    return machine.coef, machine.intercept, machine.dual_objective


@partial(bounded_jit, static_argnames="loss")
@standard_numerics()
def _by_newton(loss: OtherLoss, start: Array, given: Arguments) -> Optimum:
    """The result is NaN unless the steps settle, as they do not on a user's loss with kinks."""
    # A column far from 0 would leave the Hessian no digits, so b is that of the centred rows.
    live = given.weights[:, None] != 0
    centre = lax.stop_gradient(jnp.mean(given.X, 0, where=live))
    start = start.at[-1].add(matmul(centre, start[:-1]))

    def objective(point: Array, given: Arguments) -> Array:
        X, y, C, _, weights, closure = given
        X, y = jnp.where(live, X - centre, 0), jnp.where(weights != 0, y, 1)
        y = y if loss.regression else jnp.where(y > 0, 1, -1).astype(y.dtype)
        losses = replace(loss, closure=closure)(matmul(X, point[:-1]) + point[-1], y, 0)
        return (point[:-1] ** 2).sum() / 2 + C * (weights * losses).sum()

    def stepped(point: Array, given: Arguments) -> tuple[Array, Array]:
        gradient = jax.grad(objective)(point, given)
        step = jnp.linalg.solve(jax.hessian(objective)(point, given), gradient)
        return point - step, matmul(gradient, step)

    fixed = lax.stop_gradient(given)
    point, gains = lax.scan(lambda point, _: stepped(point, fixed), start, length=_NEWTON_STEPS)
    settled = abs(gains[-1]) <= _SETTLED * abs(objective(point, fixed))
    # At the optimum, one step has the optimum's first derivative, and two have its second.
    point = lax.scan(lambda point, _: stepped(point, given), point, length=2)[0]
    point *= jnp.where(settled, 1, jnp.nan)
    return point[:-1], point[-1] - matmul(centre, point[:-1]), objective(point, given)
