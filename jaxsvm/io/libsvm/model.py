"""What a LIBSVM model file holds, with LIBSVM's own names and signs."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxsvm.machines.pairs import class_pairs

CLASSIFIERS = "c_svc", "nu_svc"
KERNEL_PARAMETERS = {
    "linear": (),
    "polynomial": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "precomputed": (),
}
LARGEST = 2**31 - 1  # Labels, counts and indices are C's `int`.


class Model(NamedTuple):
    """f(x) = Σ coef · k(x, vector) − rho, which for a pair of classes is positive for the first."""

    svm_type: str
    kernel_type: str
    parameters: dict[str, float]  # They are the kernel's.
    # They are grouped by class, and have the columns of X. With a precomputed kernel, each is a
    # single 1 in the column that holds the similarities to its training row.
    vectors: sparse.csr_array
    coef: np.ndarray  # Row j is against the j-th of the classes other than a vector's own.
    rho: np.ndarray
    # Any of probA, probB and prob_density_marks. A pair's log-odds are −(probA · f + probB).
    probability: dict[str, np.ndarray]
    labels: np.ndarray  # This and the next are empty unless the model is a classifier.
    counts: np.ndarray  # The number of vectors in each class.

    def reordered(self, order: np.ndarray) -> Self:
        """The same classifier with `labels[order]`. A pair that turns round changes its sign."""
        k, (first, second) = len(order), class_pairs(len(order))
        numbers = np.zeros((k, k), int)
        numbers[first, second] = numbers[second, first] = np.arange(len(first))
        pairs = numbers[order[first], order[second]]
        signs = np.sign(order[second] - order[first])

        starts, members, blocks = np.r_[0, self.counts.cumsum()], [], []
        for new, old in enumerate(order):
            rivals = np.delete(order, new)
            turned = (rivals > old) != (np.arange(k - 1) >= new)
            members.append(np.arange(starts[old], starts[old + 1]))
            block = self.coef[np.ix_(rivals - (rivals > old), members[-1])]
            blocks.append(np.where(turned[:, None], -block, block))
        return self._replace(
            vectors=self.vectors[np.concatenate(members)],
            coef=np.hstack(blocks),
            rho=signs * self.rho[pairs],
            probability={
                name: values[pairs] * (signs if name == "probB" else 1)
                for name, values in self.probability.items()
            },
            labels=self.labels[order],
            counts=self.counts[order],
        )
