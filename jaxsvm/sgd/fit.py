"""`fit_primal`: the optax trainer as a pure function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.layout import Layout
from jaxsvm.kernels import Linear, static
from jaxsvm.kernels.product import batch_max
from jaxsvm.kernels.rows import as_array
from jaxsvm.machines import checks
from jaxsvm.machines.calling import Result, shapes_of, takes_one_row
from jaxsvm.machines.inputs import Inputs
from jaxsvm.runtime.arrays import matmul, pieces
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.runtime.settings import standard_numerics
from jaxsvm.sgd.derivative import Arguments, with_derivative
from jaxsvm.sgd.losses import AnyLoss, OtherLoss, loss_for
from jaxsvm.sgd.scaling import (
    OUTLIERS_WITH_LOSS,
    Moments,
    Weights,
    clipped_targets,
    curvature_bound,
    dominated_columns,
    outlier_rows,
)
from jaxsvm.sgd.trainer import (
    ADAM,
    DAMPED_ADAM,
    Batch,
    Optimizer,
    State,
    annealed_rate,
    default_batch_size,
    make_trainer,
)

_EPOCHS, _STEPS = 20, 4000  # By default, a fit takes at least this many of each.
_SMOOTH_BATCH = 1024  # The batch for a squared loss, whose derivative needs little noise.


@pytree
@dataclass(frozen=True, eq=False)
class PrimalMachine(Result):
    """What `fit_primal` returns: f(x) = w·x + b, as a pytree.

    Check `diverged`. A machine whose fit failed has NaN for its values, and predicts no label.

    Attributes
    ----------
    coef : Array of shape (n_features,)
        The weights w.
    intercept : Array of shape ()
        The constant b.
    history : Array of shape (epochs,)
        The objective after each epoch.
    opt_state : pytree
        The optimiser's state, from which `init` resumes.
    steps : Array of shape ()
        The number of the optimiser's steps.
    diverged : Array of shape ()
        Whether the fit failed. If so, training blew up after `steps` steps, or traced input was
        invalid or had rows too large for descent to reach the optimum.
    """

    coef: Array
    intercept: Array
    history: Array
    opt_state: Any
    steps: Array
    diverged: Array
    regression: bool = static()

    @property
    def _ended(self) -> Array:
        return self.diverged

    def _is_one_row(self, X: Any) -> bool:
        return shapes_of(X) == [self.coef.shape[-1:]]

    @takes_one_row
    @standard_numerics()
    def decision_function(self, X: Any) -> Array:
        """Compute f(x) = w·x + b for each row.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The rows to evaluate.

        Returns
        -------
        values : Array of shape (n_queries,)
            The value f(x) of each row, or NaN if the fit failed.
        """
        X, features = as_array(X), self.coef.shape[-1]
        if X.shape[1:] != (features,):
            raise ValueError(f"X must have shape (rows, {features}), got {X.shape}.")
        checks.check_rows(Linear(), X)
        intercept = self.intercept * jnp.where(self.diverged, jnp.nan, 1)
        return matmul(self.coef, X.T) + intercept[..., None]

    def predict(self, X: Any) -> Array:
        """Predict the class or the target of each row.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The rows to evaluate.

        Returns
        -------
        predictions : Array of shape (n_queries,)
            For a regression loss, f(x). Otherwise 1 where f(x) > 0, and −1 elsewhere. It is 0,
            which is no label, where f(x) is not finite.

        Raises
        ------
        ValueError
            If X is known to hold NaN or infinity, or this one machine's fit to have failed.
        """
        if not jnp.ndim(self.diverged) and checks.known(self.diverged):
            raise ValueError("This machine's fit failed, so it cannot predict. See `diverged`.")
        scores = self.decision_function(X)
        labels = jnp.where(scores > 0, 1, -1)
        return scores if self.regression else jnp.where(jnp.isfinite(scores), labels, 0)


@standard_numerics()
def fit_primal(
    X: Any,
    y: Any,
    *,
    C: ArrayLike = 1.0,
    loss: str | Callable[[Array, Array], Array] = "hinge",
    epsilon: ArrayLike = 0.1,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    key: Array | None = None,
    sample_weight: Any = None,
    mesh: Mesh | None = None,
    init: PrimalMachine | None = None,
) -> PrimalMachine:
    """Descend ½‖w‖² + C Σ weight · loss(y, w·x + b) by mini-batch subgradients.

    The function composes with `jit` and `vmap`. Derivatives reach C, epsilon, the weights, X and
    regression targets. With a squared loss they unroll the training. With any other they are those
    of the exact optimum, which is found only when one is asked for. With the default `optimizer`
    and `epochs`, a loss with kinks then takes its w and b from that optimum too.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The training rows.
    y : array-like of shape (n_samples,)
        The targets. With a classifier's loss they are two labels, and the one above 0 is positive.
    C : float, default=1.0
        The cost of a unit of loss. It must be finite.
    loss : str or callable, default="hinge"
        One of "hinge", "squared_hinge", "logistic", "epsilon_insensitive" and
        "squared_epsilon_insensitive". Or a JAX function `loss(f, y)` that gives each row's loss. It
        gets y as it is, and `predict` then gives f(x).
    epsilon : float, default=0.1
        The half-width of a regression loss's tube.
    optimizer : optax.GradientTransformation, default=None
        Any optax optimiser. It sees the objective divided by C Σ weight. The default is Adam, with
        steps that suit each feature's scale and fall to 0 by the last epoch.
    batch_size : int, default=None
        The most rows in a step. The default is 1,024 for a squared loss, and otherwise 256 or
        fewer.
    epochs : int, default=None
        The number of passes over the rows. The default is 20, or enough for 4,000 steps if that is
        more.
    key : PRNG key, default=None
        The key that shuffles the rows for each epoch. The default is `jax.random.key(0)`.
    sample_weight : array-like of shape (n_samples,), default=None
        A factor on C for each row, which is 1 by default. A weight of 0 removes the row.
    mesh : jax.sharding.Mesh, default=None
        The devices over which to spread the rows. Each shuffles its own rows into every batch.
    init : PrimalMachine, default=None
        An earlier result, whose weights, `opt_state` and shuffling are resumed.

    Returns
    -------
    machine : PrimalMachine
        A pytree with the methods `decision_function` and `predict`, and the attributes `coef`,
        `intercept`, `history`, `opt_state` and `steps`. Check `diverged`, which is true if the
        training blew up.

    Raises
    ------
    ValueError
        If a value is invalid, such as NaN in X, a negative C or a third label, or if a few rows are
        so large that descent cannot reach the optimum. Under tracing, `diverged` is true instead.

    References
    ----------
    - Shalev-Shwartz, Singer, Srebro and Cotter (2011). Pegasos: primal estimated sub-gradient
      solver for SVM. Mathematical Programming 127(1), 3-30.
    - Kingma and Ba (2015). Adam: a method for stochastic optimization. International Conference on
      Learning Representations.

    Examples
    --------
    >>> machine = fit_primal([[0.0], [1.0], [3.0]], [-1, -1, 1], C=10)
    >>> machine.predict([[0.5], [2.5]]).tolist(), round(float(machine.history[-1]), 2)
    ([-1, 1], 0.5)
    """
    given = Inputs(Linear(), as_array(X), mesh)
    kind = loss_for(loss, given.dtype)
    closure = kind.closure if isinstance(kind, OtherLoss) else None
    if isinstance(kind, OtherLoss):  # The training is not differentiated.
        kind = replace(kind, closure=lax.stop_gradient(closure))
    checks.check_digits(X, given.rows)
    X, targets = given.rows.astype(given.dtype), given.per_row("y", y)
    if X.ndim != 2:
        raise ValueError(f"X must be a matrix of rows and features, got shape {X.shape}.")
    if not (optimizer is None or hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax object, such as optax.sgd(0.1), got {optimizer!r}."
        )
    if not (init is None or isinstance(init, PrimalMachine)):
        raise TypeError(f"init must be a result of fit_primal, got {type(init).__name__}.")
    if init is not None and init.coef.shape != X.shape[1:]:
        raise ValueError(f"init has a coef of shape {init.coef.shape}, and X has shape {X.shape}.")
    for name, value in ("batch_size", batch_size), ("epochs", epochs):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}.")
    usual = _SMOOTH_BATCH if kind.squared else default_batch_size(given.n)
    batches = min(pieces(given.n, batch_size or usual), given.n // given.layout.devices)
    by_default, epochs = epochs is None, epochs or max(_EPOCHS, pieces(_STEPS, batches))
    numbers = given.number("C", C), given.number("epsilon", epsilon)
    weights, init = given.weights(sample_weight), given.layout.adopted(init)
    problem = _Problem(X, targets, *numbers, weights, init)
    _check_values(kind, X, y, C, epsilon, sample_weight)
    default = DAMPED_ADAM if kind.squared else ADAM
    chosen = default if optimizer is None else Optimizer(optimizer, auto_rate=False)
    key = jax.random.key(0) if key is None else given.layout.adopted(key)
    # JAX 0.7 cannot differentiate a branch that holds a typed key, so its numbers are passed.
    plan, key = (
        _Plan(chosen, kind, batches, epochs, jax.random.key_impl(key)),
        jax.random.key_data(key),
    )
    run = given.layout.entered(partial(_fit, plan, given.layout))
    machine, failed = run(problem if kind.squared else lax.stop_gradient(problem), key)
    if checks.known(failed):
        raise ValueError(OUTLIERS_WITH_LOSS)
    if kind.squared:
        return machine
    # Every entry of the history gets the derivative of the optimal objective.
    trained = machine.coef, machine.intercept, jnp.zeros_like(machine.intercept)
    finishes = optimizer is None and by_default
    coef, intercept, zero = with_derivative(
        kind, mesh, finishes, trained, Arguments(*problem[:-1], closure)
    )
    return replace(machine, coef=coef, intercept=intercept, history=machine.history + zero)


def _check_values(
    loss: AnyLoss, X: Array, y: Any, C: Any, epsilon: Any, sample_weight: Any
) -> None:
    """Refuse the invalid values that are known. Traced ones make the fit count as diverged."""
    kept = checks.kept_rows(sample_weight, len(X))
    checks.check_rows(Linear(), X, kept)
    checks.check_range("y", y, kept)
    checks.check_range("epsilon", epsilon)
    if not loss.regression:
        checks.check_two_classes(y, kept)
    if (cost := checks.known(C)) is not None and not 0 < cost < jnp.inf:
        raise ValueError(f"C must be finite and above 0, got {cost}.")
    if checks.known(sample_weight) is not None and not kept.any():
        raise ValueError("Every sample_weight is 0, so there is nothing to fit.")


class _Plan(NamedTuple):
    """The static settings of a fit."""

    optimizer: Optimizer
    loss: AnyLoss
    batches: int  # In each epoch.
    epochs: int
    generator: Any  # The kind of the random key.


class _Problem(NamedTuple):
    """The arguments of a fit that may be traced."""

    X: Array
    y: Array
    C: Array
    epsilon: Array
    weights: Array
    init: PrimalMachine | None


@partial(bounded_jit, static_argnames="plan")
def _fit(plan: _Plan, layout: Layout, problem: _Problem, key: Array) -> tuple[PrimalMachine, Array]:
    """Return the machine, and whether it failed because of outliers.

    A classifier first trains without the outliers. If they then have no loss, they would change
    nothing, and otherwise it trains again on all rows.
    """
    X, y, _, _, weights, _ = problem
    if not plan.loss.regression:
        weights = jnp.where(checks.has_two_classes(y, weights), weights, jnp.nan)
        y = jnp.where(jnp.isfinite(y), jnp.where(y > 0, 1, -1), jnp.nan).astype(y.dtype)
    outliers, fails = _outliers(*lax.stop_gradient((X, y, weights)))

    def descend(weights: Array) -> PrimalMachine:
        return _descend(plan, layout, problem._replace(y=y, weights=weights), key)

    # As a loop over two attempts, the training is compiled only once.
    def attempt(last: PrimalMachine, first: Array) -> tuple[PrimalMachine, Array]:
        no_loss = (weights > 0) & (y * last.decision_function(X) >= 1)
        wanted = first | (outliers & ~no_loss).any()
        found = lax.cond(batch_max(wanted), descend, lambda _: last, weights * ~(outliers & first))
        return optax.tree.where(wanted, found, last), wanted

    if plan.loss.regression:
        machine = descend(weights)
    else:
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(descend, weights))
        machine, attempted = lax.scan(attempt, blank, jnp.array([True, False]))
        fails &= attempted[1]
    return replace(machine, diverged=machine.diverged | fails), fails


def _outliers(X: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Return a mask of the outlying rows, and whether descent fails if they have a loss.

    In a column that they dominate, the steps are too short to move the weight from 0. For a single
    column that is right, since a huge entry with a loss holds the weight at 0, unless its target
    is huge too.
    """
    table = jnp.where((weights != 0)[:, None], jnp.c_[X, y], 0)
    outliers = outlier_rows(table[:, :-1])
    moments = Moments.of(table, weights * ~outliers), Moments.of(table, weights)
    return outliers, outliers.any() & (dominated_columns(*moments).sum() > 1)


@partial(bounded_jit, static_argnames="plan")
def _descend(plan: _Plan, layout: Layout, problem: _Problem, key: Array) -> PrimalMachine:
    """Train for all epochs, on targets that are ±1 unless the loss is a regressor's."""
    (optimizer, loss, batches, epochs, generator), (X, y, C, epsilon, weights, init) = plan, problem
    # A removed row may have held NaN.
    X, targets = (jnp.where((weights != 0)[:, None], part, 0) for part in (X, y[:, None]))
    total, size = weights.sum(), pieces(len(X), batches)
    clipped = clipped_targets(loss, X, targets, weights)
    scales = Moments.of(X, weights), Moments.of(clipped, weights), abs(targets - clipped).max()
    solvable = (C > 0) & jnp.isfinite(C) & (weights >= 0).all() & (epsilon >= 0)
    cost, earlier = jnp.where(solvable, C * total, jnp.nan), None
    if init is not None:
        resumed = Weights(init.coef[:, None], init.intercept[None])
        earlier = State(resumed, init.opt_state, init.steps, init.diverged)
    trainer, start = make_trainer(optimizer, loss, cost, epsilon, *scales, None, earlier)
    if optimizer == DAMPED_ADAM:
        curvature = curvature_bound(trainer.coordinates, X, weights / total, size)
        trainer = replace(trainer, curvature=curvature)

    @jax.checkpoint
    def epoch(state: State, index: Array) -> tuple[State, Array]:
        deal = layout.by_shard(partial(_deal_batches, batches), (None, 0), 1)
        parts = X, targets, weights * batches / total
        typed = jax.random.wrap_key_data(key, impl=generator)
        rows, wanted, shares = deal(jax.random.fold_in(typed, state.steps), parts)
        steps = (index * batches + jnp.arange(batches)).astype(X.dtype)
        rates = annealed_rate(steps, epochs * batches, start.steps.astype(X.dtype))
        stack = Batch(rows, wanted, shares, rates)
        state, _ = lax.scan(lambda state, batch: (trainer.step(state, batch), None), state, stack)
        whole = Batch(X, targets, weights / total, rates[0])
        return state, trainer.cost * trainer.mean_objective(trainer.leave(state).weights, whole)

    state, history = lax.scan(epoch, trainer.enter(start), jnp.arange(epochs))
    (coef, intercept), opt_state, steps, diverged = trainer.leave(state)
    diverged |= ~(history[-1] < trainer.cost * trainer.max_objective)
    return PrimalMachine(
        coef[:, 0], intercept[0], history, opt_state, steps, diverged, loss.regression
    )


def _deal_batches(batches: int, key: Array, parts: tuple[Array, ...]) -> list[Array]:
    """Shuffle the arrays' rows, and deal them into batches that are padded with zeros."""
    n = len(parts[0])
    order = jnp.pad(jax.random.permutation(key, n), (0, -n % batches), constant_values=n)
    index = order.reshape(-1, batches).T
    return [part.at[index].get(mode="fill", fill_value=0) for part in parts]
