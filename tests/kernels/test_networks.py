"""Networks of other libraries as the kernel, trained through the SVM."""

from functools import partial

import equinox
import jax
import numpy as np
import optax
import pytest
from flax import linen

from jaxsvm import SVC, fit_svc, kernels, tuning

from reference import blobs

X, _ = blobs()
y = abs(X[:, 0] - 0.5) > 0.7


def flax_network():
    model = linen.Sequential([linen.Dense(4), linen.tanh, linen.Dense(2)])
    return model.apply, model.init(jax.random.key(0), X[0])


def equinox_network():
    return (lambda model, x: model(x)), equinox.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))


@pytest.mark.slow
@pytest.mark.parametrize("network", [flax_network, equinox_network])
def test_the_descent_trains_a_network_as_the_kernel(network):
    def loss(kernel):
        return tuning.cv_loss(partial(fit_svc, kernels.constrain(kernel), C=10), X, y, cv=3)

    untrained = kernels.Transformed(kernels.RBF(1.0), *network())
    found = tuning.descend(loss, kernels.unconstrain(untrained), optimizer=optax.adam(0.05))
    assert found.loss < found.history[0] / 2
    new = np.random.default_rng(1).normal(0.5, size=(60, 3))
    before, after = (
        SVC(kernel=kernel, C=10).fit(X, y).score(new, abs(new[:, 0] - 0.5) > 0.7)
        for kernel in (untrained, kernels.constrain(found.params))
    )
    assert after > max(before, 0.8)
