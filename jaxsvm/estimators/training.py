"""What `PrimalSVC` and `PrimalSVR` share: fitting in rounds, and resuming on a stream."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from jaxsvm.estimators import inputs, labels, outcome
from jaxsvm.estimators.base import MeshEstimator
from jaxsvm.estimators.method import KernelEstimator, is_precomputed
from jaxsvm.estimators.optimizers import OptaxEstimator, make_optimizer
from jaxsvm.features import FeatureMap, Fourier, Nystroem
from jaxsvm.kernels import Linear
from jaxsvm.kernels.base import encodes, has_encode
from jaxsvm.kernels.capture import as_captured, as_given
from jaxsvm.kernels.encoded import objects
from jaxsvm.kernels.matrix import Matrix, quickest_form
from jaxsvm.kernels.rows import cast
from jaxsvm.machines.padding import padded_length
from jaxsvm.runtime.arrays import pieces
from jaxsvm.runtime.settings import own_settings
from jaxsvm.sgd import stream
from jaxsvm.sgd.losses import LOGISTIC, loss_for
from jaxsvm.sgd.scaling import OUTLIERS_WITH_LOSS, Weights, clipped_targets
from jaxsvm.sgd.stream import Data
from jaxsvm.sgd.trainer import (
    ADAM,
    Optimizer,
    Trainer,
    annealed_rate,
    default_batch_size,
    make_trainer,
    streaming_rate,
)

_EPOCHS, _STEPS = 1000, 20_000  # The default `max_iter` allows at least this many of each.
_FLOOR = 1e-9  # An objective below this share of that at w = 0 is as good as 0.
_EXACT_TOL = 1e-4  # The duality gap at which the exact solver stops, as in LinearSVC.
_NEGLIGIBLE = 0.1  # The penalty keeps a feature idle if C Σ weight · feature² is under this.
_TINY = np.finfo(float).tiny
_OVERFLOW = "X or y is so large that its squares overflow. Scale it first."


class PrimalEstimator(KernelEstimator, OptaxEstimator, MeshEstimator):
    C: float
    loss: Any
    n_components: int
    feature_map: str
    batch_size: int | None
    max_iter: int | None
    tol: float | str | None
    n_samples: float | None
    random_state: Any
    verbose: bool

    _regression: bool
    _state: Any
    _survey: Any

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "history_")

    def _training_data(self, X: Any, y: Any, *, reset: bool = True) -> tuple[Matrix, np.ndarray]:
        """Check X and y. Text and other objects are encoded here, once for all epochs."""
        if not encodes(self.kernel, X):
            return inputs.training_data(self, X, y, reset=reset)
        X, y = inputs.training_objects(self, objects(self.kernel, X), y)
        return np.asarray(self.kernel.encode(X)), y

    @own_settings()
    def _fit(self, data: Data) -> None:
        """Descend without the outliers, and solve exactly if that has not reached the optimum."""
        data = _weighted_rows(data)
        self._begin(data, 1)
        outliers = self._outliers(data)
        trainer, history, warning = self._train(data.without(outliers))
        outliers_matter = self._with_loss(data, outliers).any()
        # With hardly any loss left, the penalty's weak gradient can pass for convergence.
        stalled = np.square(self._state.weights.coef).sum() / 2 > 0.99 * history[-1]
        # The logistic loss is so flat that its probabilities settle long after its objective.
        stalled |= trainer.loss == LOGISTIC and self._map is None
        by_default = self.max_iter is None and self.optimizer is None and self.tol is not None
        fits = self._map is None or len(data.weights) * self._map.size <= stream.MAPPED
        if (
            fits
            and not callable(self.loss)
            and (outliers_matter or (by_default and (warning or stalled)))
        ):
            history[-1] = self._solve_exactly(trainer, data)
        elif outliers_matter:
            raise ValueError(OUTLIERS_WITH_LOSS)
        elif warning:
            outcome.warn(warning)
        self._survey = self._survey._replace(highest=data.targets.max(0))
        self._finish(history)

    def _solve_exactly(self, trainer: Trainer, data: Data) -> float:
        """Replace the weights by the optimal ones, and return their objective."""
        weights, gap = stream.exact_solution(trainer, float(self.C), data, _EXACT_TOL)
        on_all_rows = replace(trainer, cost=float(self.C) * data.weights.sum())
        objective = stream.objective(on_all_rows, weights, data)
        if not np.isfinite(objective + gap):
            raise ValueError(_OVERFLOW)
        if gap > _EXACT_TOL:
            outcome.warn(
                f"The fit ended with a duality gap of {gap:.3g} of the objective. Try scaling X, "
                "or lower C."
            )
        self._state = self._state._replace(weights=weights)
        return objective

    def _train(self, data: Data) -> tuple[Trainer, list[float], str | None]:
        """Train in rounds. Return the trainer, each epoch's objective, and any warning to give."""
        tol = self._tol()
        given = self._prepare(data, None)
        trainer, data = stream.premapped(given, data)
        batches = pieces(len(data.weights), self._batch_size(data))
        max_iter = max(_EPOCHS, pieces(_STEPS, batches)) if self.max_iter is None else self.max_iter
        max_iter = inputs.count("max_iter", max_iter)
        floor = _FLOOR * stream.objective(trainer, self._state.weights, data) + _TINY
        history, ends, change = list[float](), [], math.inf
        with tqdm(desc="Training", unit=" epochs", disable=not self.verbose) as bar:
            for epochs in [max_iter] if tol is None else stream.rounds(batches, max_iter):
                bar.total = len(history) + epochs  # Whether another round follows is not yet known.
                for objective in self._run(trainer, data, epochs, annealed_rate, data):
                    history.append(objective)
                    bar.set_postfix(objective=f"{objective:.6g}", refresh=False)
                    bar.update()
                ends.append(history[-1])
                change = stream.relative_change(ends, floor)
                if tol is None or change <= tol:
                    return given, history, None
        return given, history, _not_converged(change, max_iter)

    @own_settings()
    def _partial_fit(self, data: Data) -> None:
        fitted = self.__sklearn_is_fitted__()
        if not data.weights.any():
            if fitted:
                return
            raise ValueError("Every weight of the first batch is zero, so there is nothing to fit.")
        data = _weighted_rows(data)
        total = None if self.n_samples is None else inputs.number("n_samples", self.n_samples)
        if not fitted:
            self._begin(data, (total or np.inf) / len(data.weights))
        outliers = self._outliers(data)
        regular = data.without(outliers)
        # A feature map is too costly to apply to all rows again, only for the record.
        judged = regular if self._map is None else stream.sample_of(regular)
        history = list(self._run(self._prepare(regular, total), regular, 1, streaming_rate, judged))
        if self._with_loss(data, outliers).any():
            raise ValueError(OUTLIERS_WITH_LOSS)
        self._finish(np.r_[self.history_ if fitted else [], history])

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        text = has_encode(self.kernel_) and not hasattr(self, "n_features_in_")
        X = np.asarray(self.kernel_.encode(X)) if text else inputs.new_rows(self, X)  # type: ignore[attr-defined]
        weights = Weights(self._weights().coef, self.intercept_)
        return labels.decisions(stream.scores(self._map, weights, X, self._layout()))

    def _coef(self) -> np.ndarray:
        check_is_fitted(self)
        if self._map is not None:
            raise AttributeError("Only a model with the linear kernel has a coef_.")
        return np.asarray(self._weights().coef).T

    def _weights(self) -> Weights:
        """Return the weights with which the model predicts."""
        return self._state.weights

    def _begin(self, data: Data, repeats: float) -> None:
        """Forget earlier training, and draw a feature map for so many times as many rows."""
        if is_precomputed(self.kernel) or self._is_callable_kernel():
            raise ValueError(
                "A precomputed kernel or a plain function cannot be applied batch by batch. "
                "Subclass kernels.Kernel, or use the dual estimator."
            )
        self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        self.kernel_ = as_given(self._make_kernel(data.X, data.weights))
        regular = data.without(self._outliers(data))
        self._map = jax.device_get(self._draw_map(regular.X, regular.weights, repeats))
        self._state = self._survey = None
        # Fourier features keep no row, so `to_onnx` judges float32 by the rows' mean.
        needs_mean = isinstance(self._map, Fourier) and isinstance(regular.X, np.ndarray)
        self._centre = regular.X.mean(0) if needs_mean else None

    def _outliers(self, data: Data) -> np.ndarray:
        """Mark the outliers. There are none among texts, or under a kernel of distances."""
        bounded = self.kernel_.shift_invariant or has_encode(self.kernel_)
        return np.zeros(len(data.weights), bool) if bounded else stream.dominating_rows(data)

    def _with_loss(self, data: Data, rows: np.ndarray) -> np.ndarray:
        """Mark those of the masked rows that have a loss under the present weights."""
        found = rows.copy()
        if rows.any() and not self._regression:
            scores = stream.scores(self._map, self._state.weights, data.X[rows], self._layout())
            found[rows] = ~(data.targets[rows] * scores >= 1).all(1)
        return found

    def _draw_map(self, X: Matrix, weights: np.ndarray, repeats: float) -> FeatureMap | None:
        size = inputs.count("n_components", self.n_components)
        kind = inputs.choice("feature_map", self.feature_map, ("nystroem", "fourier"))
        if type(self.kernel_) is Linear:
            return None
        kernel, n = cast(as_captured(self.kernel_), np.float64), len(weights)
        inputs.check_dense_size((max(size, 256), X.shape[1]))
        if kind == "fourier":
            return Fourier.drawn(kernel, inputs.dense(X[:1]), jax.random.key(self._seed), size)
        shares = weights / weights.sum()
        drawn = np.random.default_rng(self._seed).choice(n, min(size, n), replace=False, p=shares)
        # Repeated landmarks change nothing, and let nearby row counts share a compiled program.
        landmarks = inputs.dense(X[np.resize(drawn, min(size, padded_length(n)))])
        cost = inputs.number("C", self.C) * weights.sum() * repeats
        # Under an absolute loss the cost also depends on the targets' unit, so all axes stay.
        feature_map = Nystroem.principal(
            kernel, landmarks, _NEGLIGIBLE / cost * (not self._regression)
        )
        if not outcome.known_definite(kernel):
            outcome.warn_if_indefinite(np.asarray(kernel(landmarks[:64])))
        return feature_map

    def _prepare(self, data: Data, total: float | None) -> Trainer:
        """Add the data to the survey, and make a trainer for it and the state to start from.

        C applies to `total` rows, or by default to all rows seen so far.
        """
        C, loss = inputs.number("C", self.C), loss_for(self.loss, float, self._regression)
        epsilon = inputs.number("epsilon", getattr(self, "epsilon", 0), strict=False)
        given = self.optimizer
        optimizer = ADAM if given is None else Optimizer(*make_optimizer(given, 1.0))
        clipped = data._replace(targets=clipped_targets(loss, *data))
        self._survey = stream.updated_survey(self._survey, clipped, self._map, self._seed)
        rows, features, targets, _ = self._survey
        if not np.isfinite([features.variance.sum(), targets.variance.sum()]).all():
            raise ValueError(_OVERFLOW)
        cost = C * targets.weight * (1 if total is None else total / rows)
        scales = features, targets, abs(data.targets - clipped.targets).max()
        trainer, self._state = make_trainer(
            optimizer, loss, cost, epsilon, *scales, self._map, self._state
        )
        return replace(trainer, layout=self._layout())

    def _run(
        self, trainer: Trainer, data: Data, epochs: int, schedule: stream.Schedule, judged: Data
    ) -> Iterator[float]:
        """Train for some epochs, and yield the objective after each. Raise if that diverges."""
        row_weight = self._survey.targets.weight / self._survey.rows
        size, limit = self._batch_size(data), float(trainer.cost) * float(trainer.max_objective)
        run = stream.run(
            trainer, self._state, data, row_weight, size, epochs, schedule, self._seed, judged
        )
        for self._state, objective in run:
            if self._state.diverged or not objective < limit:
                raise ValueError(
                    f"The optimiser diverged at step {max(int(self._state.steps), 1)}. Try scaling "
                    "X (for example with StandardScaler), or a lower learning rate."
                )
            yield objective

    def _tol(self) -> float | None:
        if self.tol == "auto":
            return 3e-3 if self._map is None else 3e-2
        return None if self.tol is None else inputs.number("tol", self.tol, strict=False)

    def _batch_size(self, data: Data) -> int:
        n = len(data.weights)
        if self.batch_size is None:
            return default_batch_size(n)
        return min(inputs.count("batch_size", self.batch_size), padded_length(n))

    def _finish(self, history: Any) -> None:
        # As plain leaves, the optimiser's state can be saved without any of optax's classes.
        state = self._state._replace(opt_state=jax.tree.leaves(self._state.opt_state))
        self._state = jax.device_get(state)
        self.history_, self.n_iter_ = np.array(history), len(history)
        self.intercept_, self.steps_ = self._state.weights.intercept, int(self._state.steps)


def _weighted_rows(data: Data) -> Data:
    X, targets, weights = inputs.weighted_rows(*data)
    return Data(quickest_form(X), targets, weights)


def _not_converged(change: float, max_iter: int) -> str:
    state = (
        "too few to judge"
        if math.isinf(change)
        else f"and the objective still moved by {change:.2g}"
    )
    return (
        f"Training stopped at max_iter={max_iter} epochs, {state}, so tol is not met. Try scaling "
        "X, lower C, or raise max_iter. LinearSVC and LinearSVR solve exactly."
    )
