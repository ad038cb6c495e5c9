"""`Multiclass`: one binary machine for each class against the rest.

It is also the base class of the machines in `pairs.py` and `crammer_singer.py`.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsvm.io import legacy
from jaxsvm.kernels.rows import Rounded
from jaxsvm.machines.calling import takes_one_row
from jaxsvm.machines.machine import per_machine, prepare_new, with_new_rows
from jaxsvm.machines.stack import Stack, by_output
from jaxsvm.machines.svc import Classifier
from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.pytrees import pytree


@pytree
@dataclass(frozen=True, eq=False, repr=False)
class Multiclass(Stack):
    """One binary machine for each class against the rest. The fields are internal.

    `dual_coef`, `intercept`, `coef` and the diagnostics have an axis over the binary machines,
    while `support`, `status`, `steps` and `gap` summarise all of them.
    """

    binaries: Classifier
    present: Values  # A mask of the classes that have weight.

    @takes_one_row
    def decision_function(self, X: Any) -> Array:
        """Compute a score for each row and class.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        scores : Array of shape (n_queries, n_classes)
            A class without weight scores 1 below the lowest.
        """
        machine, rows = with_new_rows(self, X)
        return machine._scores(rows)

    @takes_one_row
    def predict(self, X: Any) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or pytree of arrays
            The n_queries rows to evaluate, in the form of the training rows, or a single row.

        Returns
        -------
        labels : Array of shape (n_queries,)
            The class with the highest score, in 0 … n_classes − 1. It is −1, which is no label,
            where a score is NaN or the fit failed.

        Raises
        ------
        ValueError
            If X is known to hold NaN or infinity, or this one machine's fit to have failed.
        """
        return self._labels(self.decision_function(X), _highest, -1)

    margin = by_output("margin")

    @per_machine
    def _scores(self, X: Rounded) -> Values:
        scores = self._raw_scores(prepare_new(self.kernel, X, self.rows, self.origin))
        lowest = scores.min(1, keepdims=True, where=self.present, initial=jnp.inf)
        return jnp.where(self.present, scores, lowest - 1)


def _highest(scores: Array) -> Array:
    return scores.argmax(-1)


__getattr__ = legacy.former_classes(__name__)
