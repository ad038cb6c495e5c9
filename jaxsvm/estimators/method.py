"""From an estimator's kernel parameters and a user's X to a kernel object and its rows."""

from copy import deepcopy
from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.estimators import inputs
from jaxsvm.estimators.base import Estimator
from jaxsvm.estimators.inputs import count, dense, number, shape_of
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import RBF, Kernel, Linear, Polynomial, Precomputed, Sigmoid, parameters
from jaxsvm.kernels.base import encodes, has_encode
from jaxsvm.kernels.capture import as_given, captured_on_host
from jaxsvm.kernels.columns import OnDicts, are_dicts, dict_rows
from jaxsvm.kernels.encoded import encode_sparse, objects
from jaxsvm.kernels.matrix import Matrix, variance
from jaxsvm.kernels.precomputed import holds_precomputed, some_rows
from jaxsvm.kernels.rows import cast, even_sample
from jaxsvm.kernels.wrappers import is_users
from jaxsvm.machines import checks
from jaxsvm.machines.centring import origin_of
from jaxsvm.machines.machine import Machine

_NAMES = "linear", "poly", "rbf", "sigmoid", "precomputed"
_WITHOUT_GAMMA = "linear", "precomputed"


class KernelEstimator(Estimator):
    """An estimator whose parameters include its kernel's fields, as paths like `kernel__gamma`."""

    kernel: Any
    gamma: Any
    degree: int
    coef0: float

    _kernel_names: tuple[str, ...] = ("kernel",)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the estimator's parameters.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the fields of a kernel object, under paths like `kernel__gamma`.

        Returns
        -------
        params : dict
            The value of each parameter, by name.
        """
        params = super().get_params(deep)
        for name in self._kernel_names if deep else ():
            params |= _paths(name, params[name])
        return params

    def set_params(self, **params: Any) -> Self:
        """Set the estimator's parameters.

        Parameters
        ----------
        **params : dict
            The new values, by name. Kernels are immutable, so a path into one, like
            `kernel__gamma`, builds a new kernel.

        Returns
        -------
        self : object
            The estimator.
        """
        for name in self._kernel_names:
            kernel = params.get(name, getattr(self, name))
            if hasattr(kernel, "set_params") and not isinstance(kernel, Kernel):
                continue  # scikit-learn sets the parameters of such an object itself.
            for path in sorted(key for key in params if key.startswith(f"{name}__")):
                if path not in (known := _paths(name, kernel)):
                    raise ValueError(f"Invalid parameter {path!r}: {kernel!r} has {[*known]}.")
                kernel = parameters.replace(
                    kernel, path.removeprefix(f"{name}__"), params.pop(path)
                )
            params[name] = kernel
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        tags.input_tags.string = isinstance(self.kernel, Kernel) and has_encode(self.kernel)
        tags.input_tags.sparse = tags.input_tags.two_d_array = not encodes(self.kernel)
        return tags

    def _is_callable_kernel(self) -> bool:
        """Tell whether `kernel` is a plain function of two matrices, as scikit-learn takes."""
        return callable(self.kernel) and not isinstance(self.kernel, Kernel | type)

    def _is_jax_kernel_on_numbers(self) -> bool:
        kernel = self.kernel
        return not (is_precomputed(kernel) or encodes(kernel) or self._is_callable_kernel())

    def _called_kernel(self, A: Any, B: Any) -> np.ndarray:
        """Call a plain function as the kernel, and check its (len(A), len(B)) result."""
        shape = shape_of(A)[0], shape_of(B)[0]
        if not shape[1]:
            return np.empty(shape)
        gram = check_array(dense(self.kernel(A, B)), dtype=np.float64, input_name="kernel(A, B)")
        if gram.shape != shape:
            raise ValueError(f"kernel(A, B) must have shape {shape}, got {gram.shape}.")
        return gram

    def _make_kernel(self, X: Any, weights: np.ndarray) -> Kernel:
        """Check the kernel's parameters, and build the kernel for these training rows."""
        if is_precomputed(self.kernel) and X.shape[0] != X.shape[1]:
            raise ValueError(
                f"A precomputed kernel must be a square matrix: expected shape "
                f"{(X.shape[0], X.shape[0])}, got {X.shape}."
            )
        if isinstance(self.kernel, Kernel):
            given: Any = self.kernel
            kernel = deepcopy(jax.device_get(self.kernel))
            kernel = kernel._with_defaults(lambda: given.encode(X[weights > 0]))
            for field in parameters.fields(kernel):
                if field.positive:
                    _non_negative(f"kernel__{field.path}", field.value)
            if are_dicts(X) and type(kernel) is not OnDicts:
                return OnDicts.of(kernel, X)
            return kernel if encodes(kernel, X) else captured_on_host(kernel, X)
        if self._is_callable_kernel():
            return Precomputed()
        if self.kernel not in _NAMES:
            raise ValueError(
                f"kernel must be one of {_NAMES}, a Kernel or a function, got {self.kernel!r}."
            )
        gamma, coef0 = self._gamma(X, weights), number("coef0", self.coef0, minimum=-np.inf)
        degree = count("degree", self.degree, minimum=0)
        kernels = (
            Linear(),
            Polynomial(degree, gamma, coef0),
            RBF(gamma),
            Sigmoid(gamma, coef0),
            Precomputed(),
        )
        return kernels[_NAMES.index(self.kernel)]

    def _gamma(self, X: np.ndarray, weights: np.ndarray) -> Any:
        """Resolve `gamma` to a number or a vector."""
        if not isinstance(self.gamma, str):
            return _non_negative("gamma", self.gamma)
        if self.gamma == "auto" or (self.gamma == "scale" and self.kernel in _WITHOUT_GAMMA):
            return 1 / X.shape[1]
        if self.gamma != "scale":
            raise ValueError(
                f"gamma must be 'scale', 'auto', a number or a vector, got {self.gamma!r}."
            )
        # Weighted, so that a weight of k is the same as k copies of the row.
        with np.errstate(all="ignore"):
            spread = variance(X, weights)
        if not np.isfinite(spread):
            raise ValueError("X is so large that its squares overflow. Scale it first.")
        return float(1 / (X.shape[1] * spread)) if spread > 0 else 1.0


class KernelMethod(KernelEstimator):
    """An estimator that predicts from the kernel between new rows and training rows.

    A plain function as the kernel gets X as it is. A `Kernel` may get objects, or any arrays.
    """

    _kind: type[Machine] = Machine
    _channels: int | None = None  # Those of the training rows, if they were series.

    def _training_data(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        """Check X and y, and convert X to the form that the kernel takes."""
        if encodes(self.kernel, X):
            return inputs.training_objects(self, objects(self.kernel, X), y)
        if isinstance(self.kernel, Kernel) and are_dicts(X):
            return inputs.training_objects(self, dict_rows(X), y)
        if not self._is_callable_kernel():
            options = dict(
                allow_nd=isinstance(self.kernel, Kernel), finite=not is_users(self.kernel)
            )
            return inputs.training_data(self, X, y, **options)
        validate_data(self, X, y, skip_check_array=True)
        check_consistent_length(X, y)
        return inputs.any_rows(X), inputs.targets(self, column_or_1d(y, warn=True))

    def _unlabelled(self, X: Any) -> Any:
        """Check X as `_training_data` does, for a fit without y."""
        return self._training_data(X, np.ones(inputs.shape_of(X)[:1]))[0]

    def _kernel_and_rows(
        self, X: Any, weights: np.ndarray
    ) -> tuple[Kernel, Matrix, np.ndarray | None]:
        """Return the kernel, a copy of the rows less their origin, and that origin or None."""
        # This comes first, so that gamma="scale" has the same last digit for sparse and dense X.
        X = X if self._is_callable_kernel() else inputs.dense_if_narrow(X)
        kernel = self._make_kernel(X, weights)
        X = self._called_kernel(X, X) if self._is_callable_kernel() else X
        if encodes(kernel, X):
            rows, origin = encode_sparse(kernel, X), None
        else:
            rows = inputs.dense(X) if is_precomputed(kernel) else X
            origin = origin_of(kernel, rows, even_sample(weights), self._kind.moves_with_rows)
            rows = deepcopy(rows) if origin is None else rows - origin
        if checks.may_be_asymmetric(kernel):
            sample = some_rows(kernel, rows, np.unique(even_sample(weights)[::2]))
            prepared = HostRows.of(cast(kernel, np.float64), sample)
            checks.check_symmetric(prepared.gram(prepared))
        return kernel, rows, origin

    def _remember(self, kernel: Kernel, X: Any) -> None:
        """Keep what `_new_rows` needs of the kernel and the training rows."""
        self.kernel_, self.shape_fit_ = as_given(kernel), getattr(X, "shape", None) or (len(X),)
        self._training_rows = deepcopy(X) if self._is_callable_kernel() else None
        self.__dict__.pop("_channels", None)
        if self._training_rows is None and len(self.shape_fit_) == 1 and _channels_of(X):
            self._channels = _channels_of(X)

    def _new_rows(self, X: Any) -> Matrix:
        """Check new rows, and convert them as the training rows were, but for the origin."""
        if self._is_ready(X):
            return X
        check_is_fitted(self)
        inputs.refuse_tracers(self, X)
        if self._training_rows is not None:
            if not isinstance(self._training_rows, list):
                validate_data(self, X, skip_check_array=True, reset=False)
            return self._called_kernel(inputs.any_rows(X), self._training_rows)
        if len(self.shape_fit_) == 1:
            if (channels := _channels_of(X := objects(self.kernel_, X))) != self._channels:
                raise ValueError(
                    f"The series have {channels} channels, and those of the fit had "
                    f"{self._channels}. A series has the shape (steps, channels)."
                )
            return encode_sparse(self.kernel_, X)
        shape, n = inputs.shape_of(X), self.shape_fit_[0]
        if is_precomputed(self.kernel_) and len(shape) == 2 and shape[1] != n:
            raise ValueError(
                f"X has {shape[1]} features, but {type(self).__name__} is expecting {n} features "
                "as input: a precomputed kernel has a column for each training row, so the "
                f"expected shape is {(shape[0], n)}."
            )
        X = inputs.new_rows(
            self, X, allow_nd=len(self.shape_fit_) > 2, finite=not is_users(self.kernel_)
        )
        if X.shape[1:] != self.shape_fit_[1:]:
            raise ValueError(f"X must have rows of shape {self.shape_fit_[1:]}, got {X.shape[1:]}.")
        return X

    def _is_ready(self, X: Any) -> bool:
        """Tell whether X needs no conversion. The full checks take longer than predicting a row."""
        state = vars(self)
        shape = state.get("shape_fit_", ())
        if len(shape) < 2 or "feature_names_in_" in state or self._training_rows is not None:
            return False
        return inputs.is_plain(X, len(shape)) and X.shape[1:] == shape[1:]


def is_precomputed(kernel: Any) -> bool:
    """Tell whether X holds similarities to the training rows rather than features."""
    return holds_precomputed(kernel) if isinstance(kernel, Kernel) else kernel == "precomputed"


def _channels_of(rows: np.ndarray) -> int | None:
    return rows[0].shape[1] if getattr(rows[0], "ndim", 0) == 2 else None


def _paths(name: str, kernel: Any) -> dict[str, Any]:
    """List the fields of a kernel object under names like `kernel__gamma`."""
    if not isinstance(kernel, Kernel):
        return {}
    return {field.path: field.value for field in parameters.fields(kernel, f"{name}__")}


def _non_negative(name: str, value: Any) -> Any:
    if np.ndim(value) == 0:
        return number(name, value, strict=False)
    return check_array(
        value,
        ensure_2d=False,
        allow_nd=True,
        dtype=np.float64,
        copy=True,
        ensure_non_negative=True,
        input_name=name,
    )
