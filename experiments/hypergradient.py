"""Peak memory of a fit and of a hypergradient, and the gradient's error at the default tol.

python experiments/hypergradient.py --data DIR [--only NAME ...]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm import SVC, fit_svc, kernels

import suite
from measure import in_new_process


def estimator_fit(case: suite.Case, folder: Path) -> None:
    SVC(C=case.C, gamma=case.gamma, cache_size=500).fit(*suite.load(case, folder))


def hypergradient(case: suite.Case, folder: Path, x64: bool, tol: float) -> np.ndarray:
    """Of the logistic loss on every fifth row, in log gamma and log C."""
    X, y = suite.load(case, folder)
    held_out = np.arange(len(y)) % 5 == 0

    def loss(logs: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        gamma, C = jnp.exp(logs)
        machine = fit_svc(kernels.RBF(gamma), X, y, C=C, sample_weight=~held_out, tol=tol)
        return jax.nn.softplus(-y[held_out] * machine.decision_function(X[held_out])).mean()

    with jax.enable_x64(x64):
        return np.asarray(jax.jit(jax.grad(loss))(np.log([case.gamma, case.C]), X, y))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["spambase", "magic", "cod_rna_scaled"])
    arguments = parser.parse_args()
    for case in (case for case in suite.SUITE if case.name in arguments.only):
        print(f"{case.name}\n  SVC.fit: {in_new_process(estimator_fit, case, arguments.data)[1]}")
        exact, cost = in_new_process(hypergradient, case, arguments.data, True, 1e-8)
        print(f"  float64, tol=1e-8: {cost}, gradient {exact}")
        for label, x64 in ("float64", True), ("float32", False):
            gradient, cost = in_new_process(hypergradient, case, arguments.data, x64, 1e-3)
            error = np.linalg.norm(gradient - exact) / np.linalg.norm(exact)
            print(f"  {label}, tol=1e-3: {cost}, {error:.2%} off", flush=True)


if __name__ == "__main__":
    main()
