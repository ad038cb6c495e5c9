"""What the estimators that keep their training rows share: from a user's X to a kernel's rows."""

from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsvm.estimators import inputs
from jaxsvm.estimators.kernel_params import KernelEstimator, is_precomputed
from jaxsvm.estimators.widths import to_width
from jaxsvm.kernels import Kernel
from jaxsvm.kernels.base import reads_text
from jaxsvm.kernels.capture import as_given
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.rows import even_sample
from jaxsvm.kernels.text import encode_sparse, texts
from jaxsvm.kernels.wrappers import is_users
from jaxsvm.machines.fitting import origin_of
from jaxsvm.machines.machine import Machine


class KernelMethod(KernelEstimator):
    """A plain function gets X as it is, and a `Kernel` may get text, or rows of any shape."""

    _kind: type[Machine] = Machine

    def _training_data(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        if reads_text(self.kernel, X):
            return inputs.training_texts(self, X, y)
        if not self._is_callable_kernel():
            options = dict(
                allow_nd=isinstance(self.kernel, Kernel), finite=not is_users(self.kernel)
            )
            return inputs.training_data(self, X, y, **options)
        validate_data(self, X, y, skip_check_array=True)
        check_consistent_length(X, y)
        return inputs.any_rows(X), inputs.targets(self, column_or_1d(y, warn=True))

    def _unlabelled(self, X: Any) -> Any:
        return self._training_data(X, np.ones(inputs.shape_of(X)[:1]))[0]

    def _kernel_and_rows(
        self, X: Any, weights: np.ndarray
    ) -> tuple[Kernel, Matrix, np.ndarray | None]:
        """The rows are less their origin, which comes third."""
        # First, so that gamma="scale" has the same last digit for both forms, and the fit one path.
        X = X if self._is_callable_kernel() else inputs.dense_if_narrow(X)
        kernel = self._make_kernel(X, weights)
        X = self._called_kernel(X, X) if self._is_callable_kernel() else X
        if reads_text(kernel, X):
            return kernel, encode_sparse(kernel, X), None
        rows = inputs.dense(X) if is_precomputed(kernel) else X
        origin = origin_of(kernel, rows, even_sample(weights), self._kind.moves_with_rows)
        return kernel, deepcopy(rows) if origin is None else rows - origin, origin

    def _remember(self, kernel: Kernel, X: Any) -> None:
        """Keep what `_new_rows` needs."""
        self.kernel_, self.shape_fit_ = as_given(kernel), getattr(X, "shape", None) or (len(X),)
        self._training_rows = deepcopy(X) if self._is_callable_kernel() else None

    def _new_rows(self, X: Any) -> Matrix:
        """What `expansion` takes for these rows."""
        if (rest := vars(self).get("_compact")) is not None and rest.any_width:
            X = X if self._is_ready(X) else inputs.new_rows(self, X)
            return to_width(X, self.shape_fit_[-1], self.kernel_)
        if self._is_ready(X):
            return X
        check_is_fitted(self)
        if self._training_rows is not None:
            if not isinstance(self._training_rows, list):
                validate_data(self, X, skip_check_array=True, reset=False)
            return self._called_kernel(inputs.any_rows(X), self._training_rows)
        if len(self.shape_fit_) == 1:
            return encode_sparse(self.kernel_, texts(X))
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

    def _is_ready(self, X: object) -> bool:
        """Whether X needs no conversion. The full checks take longer than predicting a row does."""
        state = vars(self)
        if type(X) is not np.ndarray or X.dtype != np.float64 or "feature_names_in_" in state:
            return False
        fits = X.ndim > 1 and X.shape[1:] == state.get("shape_fit_", ())[1:] and X.size > 0
        return fits and self._training_rows is None and bool(np.isfinite(X).all())
