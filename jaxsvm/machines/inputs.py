"""The arguments of a `fit_*` function, converted to the arrays that a fit works on."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxsvm.dual.problem import Budget, Problem
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.capture import captured
from jaxsvm.kernels.precomputed import holds_precomputed
from jaxsvm.kernels.product import whole_gram
from jaxsvm.kernels.rows import (
    Rounded,
    Rows,
    as_array,
    cast,
    copied,
    count,
    even_sample,
    float_dtype,
    take,
)
from jaxsvm.kernels.wrappers import suited
from jaxsvm.machines import checks
from jaxsvm.machines.centring import is_movable
from jaxsvm.machines.machine import Machine
from jaxsvm.machines.padding import is_eager
from jaxsvm.mesh.layouts import layout_of, with_inner_type

# A warm start: (an earlier problem, its β), or (None, a `dual_coef`), or (None, None).
Init = tuple[Problem | None, Array | None]


class Inputs:
    """A function's arguments, checked for shape and cast to the dtype of X."""

    def __init__(self, kernel: Kernel, X: Any, mesh: Mesh | None = None) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a Kernel, such as kernels.RBF(0.5), got {kernel!r}.")
        rows = kernel._rows(X)
        self.n, self.dtype = count(rows), float_dtype(rows)
        if self.n == 0:
            raise ValueError("X has no rows.")
        self.layout = layout_of(mesh)
        if self.n % self.layout.devices:
            raise ValueError(
                f"The mesh's {self.layout.devices} devices cannot share X's {self.n} rows equally. "
                "jaxsvm.shard_rows pads them with rows of weight 0."
            )
        rows = self.layout.placed(rows)
        self._kernel, self._X, self.rows = suited(kernel, rows), X, cast(rows, self.dtype)

    @property
    def kernel(self) -> Kernel:
        return self._adopted(self._with_defaults(np.ones(self.n, bool)))

    def _with_defaults(self, kept: np.ndarray) -> Kernel:
        """Complete the kernel from the `kept` rows, or from all if the weights are traced."""

        def rows() -> Rows:
            found = np.asarray(self.rows) if checks.is_known(self.rows) else self.rows
            return found[kept] if kept.any() else found

        return self._kernel._with_defaults(rows)

    def for_fit(self, kept: np.ndarray) -> tuple[Kernel, Rounded]:
        """Check the kernel and the `kept` rows, and return the kernel and the rows to fit on."""
        checks.check_kernel(self._kernel)
        checks.check_rows(self._kernel, self.rows, kept)
        kernel = self._adopted(captured(self._with_defaults(kept), self.rows))
        if checks.may_be_asymmetric(kernel) and kept.any() and is_eager(kernel, self.rows):
            self._check_symmetric(kernel, even_sample(kept)[::8])
        if is_movable(kernel):
            remainder = Rounded.of(self._X, self.rows).remainder
            return kernel, Rounded(self.rows, self.layout.placed(remainder))
        if getattr(self.rows, "dtype", None) == np.float32:  # Integers may index, and stay exact.
            checks.check_digits(self._X, self.rows)
        return kernel, Rounded(self.rows)

    def _check_symmetric(self, kernel: Kernel, index: np.ndarray) -> None:
        if checks.is_known((kernel, self.rows)):
            rows = take(jax.device_get(self.rows), index)
            rows = rows.take(index, 1, mode="clip") if holds_precomputed(kernel) else rows
            checks.check_symmetric(np.asarray(whole_gram(kernel, rows)))

    def _adopted(self, kernel: Kernel) -> Kernel:
        return cast(with_inner_type(self.layout.adopted(copied(kernel))), self.dtype)

    def number(self, name: str, value: ArrayLike) -> Array:
        if np.ndim(value) != 0:
            raise ValueError(
                f"{name} must be one number, got shape {np.shape(value)}. Use jax.vmap for several."
            )
        return with_inner_type(jnp.asarray(self.layout.adopted(copied(value)), self.dtype))

    def per_row(self, name: str, values: Any) -> Array:
        array = as_array(values, name)
        if array.shape != (self.n,):
            raise ValueError(
                f"{name} must have shape {(self.n,)}, one per row of X, got {array.shape}."
            )
        if array.dtype != self.dtype and checks.is_known(array):
            # JAX would compile this conversion for each length.
            array = jax.device_put(np.asarray(array, self.dtype))
        return self.layout.placed(array).astype(self.dtype)

    def weights(self, sample_weight: Any) -> Array:
        return self.per_row(
            "sample_weight", np.ones(self.n) if sample_weight is None else sample_weight
        )

    def budget(self, tol: ArrayLike, max_steps: ArrayLike | None) -> Budget:
        """Build the budget. A `max_steps` of None stays None until the QP's size is known."""
        if max_steps is not None:
            if not isinstance(max_steps, jax.Array):
                max_steps = np.minimum(max_steps, np.iinfo(np.int32).max)
            max_steps = jnp.asarray(self.layout.adopted(max_steps), jnp.int32)
        return Budget(self.number("tol", tol), max_steps)

    def init(self, init: Any, machine_class: type[Machine]) -> Init:
        """Convert the user's `init` into a warm start for a machine of this class."""
        coef = None if init is None else self.per_row("init", getattr(init, "dual_coef", init))
        return self.earlier(init) if type(init) is machine_class else (None, coef)

    def earlier(self, machine: Machine) -> Init:
        problem = replace(machine.problem.with_rows(None, None), layout=self.layout)
        return cast(self.layout.adopted((problem, machine.solution.coef)), self.dtype)
