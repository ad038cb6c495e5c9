"""Mini-batch subgradient descent on ½‖w‖² + C Σ weight · loss, one optax step at a time."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.features import FeatureMap
from jaxsvm.runtime.arrays import Values, matmul
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.sgd.losses import AnyLoss, is_of_residuals
from jaxsvm.sgd.scaling import MOMENTUM, Coordinates, Moments, Weights

_BLOWN_UP = 1e8  # An objective of this many times the usual loss has diverged.


class Optimizer(NamedTuple):
    transformation: optax.GradientTransformation
    auto_rate: bool  # Whether its own rate is 1, so that the trainer chooses the rates.


def _damped_update(gradient: Any, state: Any, params: Any, *, damping: Array, **_: Any) -> Any:
    """Take Adam's step with `damping` for its epsilon, which limits the step's length."""
    # Without eps_root, a coordinate whose gradient is 0 gives the training a derivative of NaN.
    return optax.adam(1.0, MOMENTUM, eps=damping, eps_root=1e-16).update(gradient, state, params)


ADAM = Optimizer(optax.adam(1.0), auto_rate=True)
DAMPED_ADAM = Optimizer(
    optax.GradientTransformationExtraArgs(ADAM.transformation.init, _damped_update), auto_rate=True
)


class Entries(NamedTuple):
    """The nonzero entries of a batch of sparse rows, padded with zeros."""

    values: Values
    rows: Values
    columns: Values


class Batch(NamedTuple):
    rows: Values | Entries
    targets: Values  # (rows, outputs)
    shares: Values  # The rows' weights, scaled to add up to 1 in a typical batch.
    rate: Values  # The learning rate, as a share of the peak.


class State(NamedTuple):
    weights: Weights
    opt_state: Any
    steps: Array
    diverged: Array  # If so, the other fields are as they were before the step that failed.


def default_batch_size(n: int) -> int:
    """Choose a power of two that gives even a short epoch a few steps."""
    return min(max(1 << (n - 1).bit_length(), 64) // 4, 256)


def annealed_rate(step: Any, steps: int, done: Any) -> Any:
    """Return the rate at a `step` of a run of `steps`, after `done` steps of earlier runs.

    It falls to 0 as a cube. That leaves many steps at low rates, which a hinge loss needs to
    converge on its kinks.
    """
    return (steps / (steps + done)) ** 0.5 * (1 - step / steps) ** 3


def streaming_rate(step: Any, steps: int, done: Any) -> Any:
    """Return the rate when the end is unknown. It falls, but slowly enough to go any distance."""
    return 0.5 * (1 + (done + step) / 10) ** -0.7


@pytree
@dataclass(frozen=True)
class Trainer:
    """One step of descent on the objective over C Σ weight: the mean loss plus a small penalty."""

    optimizer: Optimizer = field(metadata={"static": True})
    loss: AnyLoss = field(metadata={"static": True})
    cost: Array  # C Σ weight
    epsilon: Array
    feature_map: FeatureMap | None
    coordinates: Coordinates
    peak_rate: Array
    max_objective: Array  # A mean objective past this means that the descent has diverged.
    curvature: Array | float = 0.0  # `DAMPED_ADAM` moves no further than the gradient over this.
    layout: Layout = field(default=ONE_DEVICE, metadata={"static": True})  # Of a stream's batches.

    def enter(self, state: State) -> State:
        """Express the state's weights in the optimiser's coordinates, as `step` takes them."""
        return state._replace(weights=self.coordinates.point(state.weights))

    def leave(self, state: State) -> State:
        """Undo `enter`."""
        return state._replace(weights=self.coordinates.weights(state.weights))

    def step(self, state: State, batch: Batch) -> State:
        """Take one step on a batch, or mark the state as diverged and leave it unchanged."""
        coordinates, scale = self.coordinates, self.coordinates.unit ** (1 + self.loss.squared)

        def value_fn(point: Weights) -> Array:
            return self.mean_objective(coordinates.weights(point), batch) / scale

        value, gradient = jax.value_and_grad(value_fn)(state.weights)
        extras = dict(value=value, grad=gradient, value_fn=value_fn)
        rate = batch.rate * self.peak_rate
        if self.optimizer == DAMPED_ADAM:
            extras["damping"] = rate * self.curvature
        update = optax.with_extra_args_support(self.optimizer.transformation).update
        updates, opt_state = update(gradient, state.opt_state, state.weights, **extras)
        if self.optimizer.auto_rate:
            updates = optax.tree.scale(rate, updates)
        point = optax.apply_updates(state.weights, updates)
        valid = (value * scale < self.max_objective) & jnp.isfinite(optax.tree.sum(point))
        valid &= ~state.diverged
        moved = State(point, opt_state, state.steps + 1, state.diverged)
        return optax.tree.where(valid, moved, state._replace(diverged=~valid))

    def mean_objective(self, weights: Weights, batch: Batch) -> Array:
        scores = self._products(batch, weights.coef) + weights.intercept
        losses = self.loss(scores, batch.targets, self.epsilon)
        return (weights.coef**2).sum() / (2 * self.cost) + (batch.shares[:, None] * losses).sum()

    def _products(self, batch: Batch, coef: Array) -> Array:
        if isinstance(batch.rows, Entries):
            values, rows, columns = batch.rows
            terms = values[:, None] * coef[columns]
            return jax.ops.segment_sum(terms, rows, len(batch.shares), indices_are_sorted=True)
        if self.feature_map is None:
            return matmul(batch.rows, coef)
        return self.feature_map.scores(batch.rows, coef)


@partial(bounded_jit, static_argnames=("optimizer", "loss"))
def make_trainer(
    optimizer: Optimizer,
    loss: AnyLoss,
    cost: Values,
    epsilon: Values,
    features: Moments,
    targets: Moments,
    clipped_by: Values,
    feature_map: FeatureMap | None,
    earlier: State | None,
) -> tuple[Trainer, State]:
    """Make a trainer that suits the data, and the state in which it starts or resumes.

    `cost` is C Σ weight. `targets` describes the clipped targets, and `clipped_by` is the most by
    which one was clipped. The `earlier` state may hold the optimiser's state as plain leaves.
    """
    coordinates = Coordinates()
    if optimizer.auto_rate:
        coordinates = Coordinates.suited_to(loss, cost, features, targets)
    usual_loss = (1 + targets.variance.max()) ** (1 if loss.squared else 0.5)
    rate, limit = coordinates.rate(features), _BLOWN_UP * (usual_loss + clipped_by)
    trainer = Trainer(optimizer, loss, cost, epsilon, feature_map, coordinates, rate, limit)
    coef = jnp.zeros((len(features.mean), len(targets.mean)), targets.mean.dtype)
    weights = Weights(coef, targets.mean * is_of_residuals(loss, targets.mean, targets.variance))
    opt_state = optimizer.transformation.init(coordinates.point(weights))
    fresh = State(weights, opt_state, jnp.int32(0), jnp.bool(False))
    like, structure = jax.tree.flatten(fresh)
    leaves = like if earlier is None else jax.tree.leaves(earlier._replace(diverged=like[-1]))
    if [jnp.shape(leaf) for leaf in leaves] != [jnp.shape(leaf) for leaf in like]:
        raise ValueError("Training began with another kind of optimizer, whose state does not fit.")
    typed = (jnp.asarray(new, jnp.result_type(old)) for new, old in zip(leaves, like, strict=True))
    return trainer, jax.tree.unflatten(structure, typed)
