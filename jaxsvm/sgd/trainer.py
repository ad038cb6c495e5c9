"""Mini-batch subgradient descent on ½‖w‖² + C Σ weight · loss, one optax step at a time."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxsvm.dual.layout import ONE_DEVICE, Layout
from jaxsvm.features import FeatureMap
from jaxsvm.linear.terms import Loss
from jaxsvm.runtime.arrays import Values, matmul
from jaxsvm.runtime.compiling import bounded_jit
from jaxsvm.runtime.pytrees import pytree
from jaxsvm.sgd.scaling import MOMENTUM, Frame, Moments, Weights

_BLOWN_UP = 1e8  # times the usual loss


class Optimizer(NamedTuple):
    transformation: optax.GradientTransformation
    paced: bool  # whether its learning rate is 1, for the trainer to choose coordinates and rates


def _damped_update(gradient: Any, state: Any, params: Any, *, damping: Array, **_: Any) -> Any:
    # Without eps_root, a coordinate whose gradient is 0 gives the training a derivative of NaN.
    return optax.adam(1.0, MOMENTUM, eps=damping, eps_root=1e-16).update(gradient, state, params)


ADAM = Optimizer(optax.adam(1.0), paced=True)
DAMPED_ADAM = Optimizer(
    optax.GradientTransformationExtraArgs(ADAM.transformation.init, _damped_update), paced=True
)


class Entries(NamedTuple):
    """The entries of a batch, padded with zeros."""

    values: Values
    rows: Values
    columns: Values


class Batch(NamedTuple):
    rows: Values | Entries
    targets: Values  # (rows, outputs)
    shares: Values  # the rows' weights, scaled to add up to 1 in a typical batch
    rate: Values  # from `annealed` or `streaming`


class State(NamedTuple):
    weights: Weights
    opt_state: Any
    steps: Array
    diverged: Array  # if so, the rest is as it was before the step that failed


def default_batch_size(n: int) -> int:
    """A power of two that gives a short epoch a few steps."""
    return min(max(1 << (n - 1).bit_length(), 64) // 4, 256)


def annealed(step: Any, steps: int, done: Any) -> Any:
    """The rate at each step of a run. It falls to 0, from a height that earlier runs lower.

    The cube leaves many steps at low rates, which a hinge needs to settle on its kinks.
    """
    return (steps / (steps + done)) ** 0.5 * (1 - step / steps) ** 3


def streaming(step: Any, steps: int, done: Any) -> Any:
    """The rate when the end is unknown. It falls, but slowly enough to go any distance."""
    return 0.5 * (1 + (done + step) / 10) ** -0.7


@pytree
@dataclass(frozen=True)
class Trainer:
    """The optimiser sees the objective over C Σ weight: the mean loss, plus a small penalty."""

    optimizer: Optimizer = field(metadata={"static": True})
    loss: Loss = field(metadata={"static": True})
    cost: Array  # C Σ weight
    epsilon: Array
    feature_map: FeatureMap | None
    frame: Frame
    pace: Array  # the highest learning rate
    ceiling: Array  # a mean objective past this means that the descent has diverged
    stiffness: Array | float = 0.0  # DAMPED_ADAM moves no further than the gradient over this
    layout: Layout = field(default=ONE_DEVICE, metadata={"static": True})  # of a host's batches

    def allowing(self, excess: Values) -> "Trainer":
        """With room under the ceiling for the targets' excess over those that set the frame."""
        return replace(self, ceiling=self.ceiling + _BLOWN_UP * abs(excess).max())

    def enter(self, state: State) -> State:
        """The state with its weights in the frame, as `step` takes it."""
        return state._replace(weights=self.frame.point(state.weights))

    def leave(self, state: State) -> State:
        return state._replace(weights=self.frame.weights(state.weights))

    def step(self, state: State, batch: Batch) -> State:
        frame, scale = self.frame, self.frame.unit ** (1 + self.loss.squared)

        def value_fn(point: Weights) -> Array:
            return self.mean_objective(frame.weights(point), batch) / scale

        value, gradient = jax.value_and_grad(value_fn)(state.weights)
        extras, rate = dict(value=value, grad=gradient, value_fn=value_fn), batch.rate * self.pace
        if self.optimizer == DAMPED_ADAM:
            extras["damping"] = rate * self.stiffness
        update = optax.with_extra_args_support(self.optimizer.transformation).update
        updates, opt_state = update(gradient, state.opt_state, state.weights, **extras)
        if self.optimizer.paced:
            updates = optax.tree.scale(rate, updates)
        point = optax.apply_updates(state.weights, updates)
        sound = (value * scale < self.ceiling) & jnp.isfinite(optax.tree.sum(point))
        sound &= ~state.diverged
        moved = State(point, opt_state, state.steps + 1, state.diverged)
        return optax.tree.where(sound, moved, state._replace(diverged=~sound))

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
def prepared(
    optimizer: Optimizer,
    loss: Loss,
    cost: Array,
    epsilon: Array,
    features: Moments,
    targets: Moments,
    feature_map: FeatureMap | None,
    earlier: State | None,
) -> tuple[Trainer, State]:
    """A trainer that suits the data, and the state in which it starts or resumes."""
    frame = Frame.fitting(loss, cost, features, targets) if optimizer.paced else Frame()
    ceiling = _BLOWN_UP * (1 + targets.variance.max()) ** (1 if loss.squared else 0.5)
    trainer = Trainer(
        optimizer, loss, cost, epsilon, feature_map, frame, frame.rate(features), ceiling
    )
    coef = jnp.zeros((len(features.mean), len(targets.mean)), targets.mean.dtype)
    weights = Weights(coef, targets.mean * loss.regression)
    opt_state = optimizer.transformation.init(frame.point(weights))
    fresh = State(weights, opt_state, jnp.int32(0), jnp.bool(False))
    like, structure = jax.tree.flatten(fresh)
    leaves = like if earlier is None else jax.tree.leaves(earlier._replace(diverged=like[-1]))
    if [jnp.shape(leaf) for leaf in leaves] != [jnp.shape(leaf) for leaf in like]:
        raise ValueError("Training began with another kind of optimizer, whose state does not fit.")
    typed = (jnp.asarray(new, jnp.result_type(old)) for new, old in zip(leaves, like, strict=True))
    return trainer, jax.tree.unflatten(structure, typed)
