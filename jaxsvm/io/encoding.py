"""Convert an estimator to a JSON tree and named arrays, and back.

Decoding imports nothing that a file names. It rebuilds the classes listed here, and those of the
user's own that the process already has. The names and fields of the listed classes are part of the
file format, so changing one needs an entry in `legacy`.
"""

import dataclasses
import inspect
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas as pd
from scipy import sparse
from sklearn import config_context, model_selection
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import get_routing_for_object

from jaxsvm import kernels
from jaxsvm.dual.problem import Problem, Solution, Status
from jaxsvm.estimators import linear, outliers, primal, search, svc, svr
from jaxsvm.estimators.auto import AutoSVC, AutoSVR
from jaxsvm.estimators.auto.categories import Categories, Text
from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.estimators.auto.dates import Dates
from jaxsvm.estimators.auto.intervals import Spread
from jaxsvm.estimators.auto.numbers import Curve, Numbers
from jaxsvm.estimators.base import Estimator
from jaxsvm.estimators.formulation import FormulationEstimator, defined_estimators
from jaxsvm.estimators.local import LocalSVC, LocalSVR
from jaxsvm.estimators.svr import QuantileSVR
from jaxsvm.estimators.unsupervised.base import View
from jaxsvm.estimators.unsupervised.clustering import KernelKMeans, SupportVectorClustering
from jaxsvm.estimators.unsupervised.ica import KernelICA
from jaxsvm.estimators.unsupervised.pca import KernelCCA, KernelPCA
from jaxsvm.features import Fourier, Nystroem
from jaxsvm.io import legacy
from jaxsvm.kernels import Kernel, Transformed
from jaxsvm.kernels.base import Power, Product, Scaled, Sum
from jaxsvm.kernels.columns import OnDicts
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.wrappers import Densified
from jaxsvm.machines.calibration import Calibration, IteratedCalibration
from jaxsvm.machines.dual import DualMachine
from jaxsvm.machines.expansion import Record
from jaxsvm.machines.local import Cell, LocalModel
from jaxsvm.machines.model import Model
from jaxsvm.machines.outliers import Ball, OneClass
from jaxsvm.machines.pairs import OneAgainstOne
from jaxsvm.machines.partition import Coordinates, Partition
from jaxsvm.machines.quantile import QuantileRegressor, Quantiles
from jaxsvm.machines.stack import Stack
from jaxsvm.machines.svc import (
    Classifier,
    LeastSquaresClassifier,
    NuClassifier,
    SquaredHingeClassifier,
)
from jaxsvm.machines.svr import Regressor
from jaxsvm.sgd.scaling import Moments, Weights
from jaxsvm.sgd.stream import Survey
from jaxsvm.sgd.trainer import State
from jaxsvm.unsupervised.base import Sums

ESTIMATORS = (
    *(svc.SVC, svc.NuSVC, svr.SVR, svr.NuSVR, outliers.OneClassSVM, outliers.SVDD),
    *(linear.LinearSVC, linear.LinearSVR, primal.PrimalSVC, primal.PrimalSVR),
    *(search.GradientSearchCV, AutoSVC, AutoSVR, QuantileSVR, LocalSVC, LocalSVR),
    *(SupportVectorClustering, KernelPCA, KernelKMeans, KernelCCA, KernelICA),
)
_KERNELS = [k for k in vars(kernels).values() if isinstance(k, type) and issubclass(k, Kernel)]
_RECORDS = (
    *(kind for kind in _KERNELS if kind not in (Kernel, Transformed)),
    *(Scaled, Sum, Product, Power, Densified, OnDicts),
    *(Classifier, NuClassifier, Regressor, OneClass, Ball, OneAgainstOne, Calibration),
    *(Problem, Solution, SparseRows, State, Weights, Moments, Survey, Nystroem, Fourier),
    *(Sums, View, Columns, Numbers, Categories, Curve, DualMachine, QuantileRegressor, Quantiles),
    *(Model, IteratedCalibration, SquaredHingeClassifier, LeastSquaresClassifier),
    *(Text, Dates, Spread, LocalModel, Cell, Coordinates, Partition),
)
_SPLITTERS = [
    getattr(model_selection, name)
    for name in model_selection.__all__
    if name.endswith(("KFold", "Split", "Out"))
]
_CLASSES = {kind.__name__: kind for kind in (*ESTIMATORS, *_RECORDS, *_SPLITTERS)}
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}
_SPARSE = {kind.__name__: kind for kind in (sparse.csr_array, sparse.csr_matrix)}
_OF_ONE_PROCESS = "mesh", "layout", "_keeps_rows"
_REQUESTS = "_metadata_request"  # Here scikit-learn keeps what `set_fit_request` was told.
_PICKLED = "_closures"  # Here a pickle has its optax object, which `__setstate__` would unpickle.
_LEFT_OUT = "an object of the user's own, which saving left out"


class ForeignCode(Exception):
    """The user's own code is missing, or is not what the file was saved with."""


class OwnCode(NamedTuple):
    """A piece of the user's own code in a kernel. A file holds only its name and its place."""

    code: Any  # A user's class or function.
    holder: Any  # The kernel that the code belongs to.

    @property
    def name(self) -> str:
        return getattr(self.code, "__name__", type(self.code).__name__)

    def resembles(self, other: "OwnCode") -> bool:
        """Tell whether one may be a copy of the other, such as a fit makes.

        A copy of a function or class is itself, but that of a method or an object is not equal.
        """
        if inspect.isfunction(self.code) or inspect.isclass(self.code):
            same = self.code is other.code
        else:
            same = type(self.code) is type(other.code)
        return same and _shapes(self.holder) == _shapes(other.holder)


def has_own_code(kernel: Any) -> bool:
    """Tell whether the kernel holds a class or function of the user's own."""
    return next(_own_code(kernel), None) is not None


class Encoder:
    """Turns one estimator into a JSON tree, and collects the arrays that the tree names."""

    def __init__(self, estimator: Any) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[int, tuple[str, object]] = {}  # It holds each array, to keep its id.
        inner = getattr(estimator, "estimator", estimator)
        names = getattr(inner, "_kernel_names", ())
        self._code = list(_own_code([getattr(inner, name) for name in names]))
        self._turns: Counter[object] = Counter()
        # A search's candidates are no copies, so to resemble the kernel's code is not enough.
        grid = model_selection.ParameterGrid(getattr(estimator, "choices", None) or {})
        for candidate in _own_code([list(chosen.values()) for chosen in grid]):
            if not any(candidate.code == own.code for own in self._code):
                raise _not_in_kernel(candidate.code)

    def encode(self, value: Any) -> Any:
        """Return a JSON value as it is, and any other as an object whose one key names its type."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        tag, content = self._tagged(value, kind)
        return {tag: content}

    def _tagged(self, value: Any, kind: type) -> tuple[str, Any]:
        if kind in (float, Status):
            return kind.__name__, repr(value) if kind is float else int(value)
        if kind in (list, tuple, dict):
            return kind.__name__, self._each(value.items() if kind is dict else value)
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "typed key", self._each(
                [jax.random.key_data(value), str(jax.random.key_impl(value))]
            )
        if isinstance(value, np.ma.MaskedArray):
            return "masked", self._each([value.data, value.mask])
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            if value.dtype.kind in "OT":
                return "objects", self._each([value.shape, list(np.ravel(value)), value.dtype.kind])
            if value.dtype.isbuiltin == 2:  # An npz file lacks JAX's own types, such as bfloat16.
                bits = np.asarray(value).view(f"u{value.dtype.itemsize}")
                return "bits", self._each(
                    [bits[()] if np.isscalar(value) else bits, value.dtype.name]
                )
            # An array is written once, although several kernels may hold it.
            name, _ = self._names.setdefault(id(value), (str(len(self.arrays)), value))
            self.arrays[name] = np.asarray(value)
            return "scalar" if isinstance(value, np.generic) else "array", name
        if kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas"):
            return "frame", self.encode({name: part.to_numpy() for name, part in value.items()})
        if kind.__name__ == "Series" and kind.__module__.startswith("pandas"):
            return self._tagged(value.to_numpy(), np.ndarray)
        if kind in _SPARSE.values():
            parts = value.data, value.indices, value.indptr
            return "sparse", self._each([kind.__name__, parts, value.shape])
        if kind is np.random.RandomState:
            return "random", self.encode(value.get_state())
        if kind in _CLASSES.values():
            return "instance", [kind.__name__, self._state(value)]
        if isinstance(value, FormulationEstimator):
            return "own estimator", [kind.__module__, kind.__qualname__, self._state(value)]
        if kind is Transformed:
            (inner, arrays), layout = value._flatten()
            return "Transformed", [self._place(layout.fn, value), *self._each([inner, arrays])]
        if isinstance(value, Kernel):
            return "own kernel", [self._place(kind), self._state(value)]
        if places := self._networks_for(value):
            # A search's results hold the `params` of a `Transformed` kernel on their own.
            code, holder = self._code[places[0]]
            (_, arrays), _ = Transformed(holder.kernel, code, value)._flatten()
            return "params", [self._in_turn("params", places), self.encode(arrays)]
        if callable(value):
            return "own code", self._place(value)
        raise TypeError(f"save cannot write a {kind.__name__}. Use joblib.dump for this estimator.")

    def _each(self, values: Any) -> list[Any]:
        return [self.encode(value) for value in values]

    def _state(self, value: Any) -> dict[str, Any]:
        """Encode the attributes of an object, without those that belong to this process."""
        state = dict(getattr(value, "__dict__", None) or getattr(value, "_asdict", dict)())
        if isinstance(value, Record):
            state = value.__getstate__()
        if type(value) in _SPLITTERS:
            state = _arguments(value) | {name: None for name in state if name == _REQUESTS}
        if type(value) in ESTIMATORS and "optimizer" in state:
            state["optimizer"] = _optimizer_name(state["optimizer"])
        if isinstance(value, Estimator | Problem | Stack):
            state = {name: part for name, part in state.items() if name not in _OF_ONE_PROCESS}
        if _REQUESTS in state:
            state[_REQUESTS] = _requests(value)
        return {name: self.encode(part) for name, part in state.items()}

    def _networks_for(self, params: Any) -> list[int]:
        """Find the places of the `Transformed` kernels that could have these `params`."""
        structure: Any = jax.tree.structure(params)
        return [
            place
            for place, (code, holder) in enumerate(self._code)
            if type(holder) is Transformed
            and structure.num_nodes > 1
            and structure == jax.tree.structure(holder.params)
            and _shapes(Transformed(holder.kernel, code, params)) == _shapes(holder)
        ]

    def _place(self, code: Any, holder: Any = None) -> list[Any]:
        """Find the position of `code` among the kernel's own code, and list all their names."""
        wanted = OwnCode(code, holder)
        if not (places := [place for place, own in enumerate(self._code) if own.resembles(wanted)]):
            raise _not_in_kernel(code)
        return self._in_turn("code", places)

    def _in_turn(self, purpose: str, places: list[int]) -> list[Any]:
        """Take places that look alike in turn, as each copy of a kernel has its parts in order."""
        turn = self._turns[purpose, *places]
        self._turns[purpose, *places] += 1
        return [places[turn % len(places)], [own.name for own in self._code]]


class Decoder:
    """Rebuilds an estimator from a file of this `version`. `kernel` supplies the user's code."""

    def __init__(self, arrays: Mapping[str, np.ndarray], kernel: Any, version: int) -> None:
        self._arrays, self._code, self._version = arrays, list(_own_code(kernel)), version

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "float":
                return float(content)
            case "Status":
                return Status(content)
            case "list" | "tuple" | "dict":
                return _CONTAINERS[tag](map(self.decode, content))
            case "array":
                return self._arrays[content]
            case "scalar":
                return self._arrays[content][()]
            case "key":
                return jax.random.wrap_key_data(self.decode(content))
            case "typed key":
                data, name = map(self.decode, content)
                return jax.random.wrap_key_data(data, impl=name)
            case "masked":
                return np.ma.MaskedArray(*map(self.decode, content))
            case "bits":
                bits, name = map(self.decode, content)
                return bits.view(name)
            case "objects":
                shape, items, dtype = map(self.decode, content)
                return np.fromiter(items, object, len(items)).reshape(shape).astype(dtype)
            case "frame":
                return pd.DataFrame(self.decode(content))
            case "sparse":
                name, parts, shape = map(self.decode, content)
                return _checked(_SPARSE[name](parts, shape))
            case "random":
                random = np.random.RandomState()
                random.set_state(self.decode(content))
                return random
            case "class":
                return _CLASSES[content]
            case "instance":
                name, state = content
                return self._instance(_CLASSES.get(name) or legacy.renamed_class(name), state)
            case "own estimator":
                return self._own_estimator(*content)
            case "own kernel":
                return self._own_kernel(self._given(*content[0]).code, content[1])
            case "own code":
                return self._given(*content).code
            case "params":
                return self._transformed(content[0], None, self.decode(content[1])).params
            case "Transformed":
                return self._transformed(content[0], *map(self.decode, content[1:]))
        raise KeyError(tag)

    def _transformed(
        self, place: list[Any], inner: Kernel | None, arrays: list[Any]
    ) -> Transformed:
        """Rebuild a `Transformed` kernel from the user's function and the file's arrays."""
        holder = self._given(*place).holder
        (_, given), layout = holder._split(traces_floats=True)
        if len(given) != len(arrays):
            # Before format 8, Python floats were static, and so came with the code.
            (_, given), layout = holder._split(traces_floats=False)
        if list(map(np.shape, given)) != list(map(np.shape, arrays)):
            raise ForeignCode("The kernel's params do not have the shapes that were saved.")
        return Transformed._unflatten(layout, (inner, arrays))

    def _instance(self, kind: Any, state: dict[str, Any]) -> Any:
        """Build an object of the class `kind` from its encoded state."""
        state = {name: self.decode(part) for name, part in state.items()}
        if _PICKLED in state and issubclass(kind, BaseEstimator):
            raise ValueError("The file holds a pickle, and loading it could run any code.")
        requests = state.pop(_REQUESTS, {})
        if not issubclass(kind, Kernel):
            state = legacy.current(legacy.stamped(state, self._version))
        if kind is SparseRows:
            _checked(SparseRows(**state).compressed())
        if kind in _SPLITTERS:
            instance = kind(**{name: state[name] for name in state.keys() & _parameters(kind)})
        elif issubclass(kind, Estimator):
            instance = object.__new__(kind)
            instance.__setstate__(legacy.stamped(state))
        elif issubclass(kind, tuple) or dataclasses.is_dataclass(kind):
            instance = kind(**state)
        else:
            instance = object.__new__(kind)
            vars(instance).update(state)
        with config_context(enable_metadata_routing=True):
            for method, aliases in requests.items():
                getattr(instance, f"set_{method}_request")(**aliases)
        return instance

    def _own_estimator(self, module: str, name: str, state: dict[str, Any]) -> Any:
        """Find a user's estimator class by name. It may have moved, or been defined again."""
        namesakes = [kind for kind in defined_estimators() if kind.__qualname__ == name]
        found = [kind for kind in namesakes if kind.__module__ == module] or namesakes
        if len({kind.__module__ for kind in found}) != 1:
            raise ForeignCode(
                f"This model was saved with a class of your own, {module}.{name}. Import or define "
                "that class, and no other of its name, before you load the file."
            )
        public = {name for name in state if not name.startswith("_") and not name.endswith("_")}
        if unknown := public - found[-1]().get_params(deep=False).keys():
            raise ForeignCode(f"{name} was saved with {sorted(unknown)}, which it no longer takes.")
        return self._instance(found[-1], state)

    def _own_kernel(self, kind: type[Kernel], state: dict[str, Any]) -> Kernel:
        try:
            return self._instance(kind, state)
        except TypeError as error:
            raise ForeignCode(
                f"The kernel {kind.__name__} was saved with the fields {list(state)}, which the "
                f"class that was passed in does not take: {error}"
            ) from error

    def _given(self, place: int, names: list[str]) -> OwnCode:
        """Look up the user's code at `place`, after checking that its names are the saved ones."""
        if (given := [own.name for own in self._code]) != names:
            raise ForeignCode(
                f"This model was saved with code of your own: {', '.join(names)}. Pass its kernel "
                f"in again, as load(path, kernel=...); got {', '.join(given) or 'none of it'}."
            )
        return self._code[place]


def _checked(matrix: Any) -> Any:
    """Check every index, which SciPy's constructor does not, and its compiled code relies on."""
    matrix.check_format(full_check=True)
    if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this if the last pointer is 0.
        raise ValueError("A row of a sparse matrix ends before it starts.")
    return matrix


def _parameters(kind: type) -> list[str]:
    return list(inspect.signature(kind).parameters)


def _arguments(splitter: Any) -> dict[str, Any]:
    """Give the arguments of a splitter's constructor. A repeated one has no `n_splits`."""
    return {
        name: splitter.get_n_splits() // splitter.n_repeats
        if name == "n_splits" and hasattr(splitter, "n_repeats")
        else getattr(splitter, name)
        for name in _parameters(type(splitter))
    }


def _requests(consumer: Any) -> dict[str, dict[str, Any]]:
    """List, for each `set_*_request` method, the arguments that restore the present requests."""
    found = get_routing_for_object(BaseEstimator.get_metadata_routing(consumer))
    setters = (name for name in dir(consumer) if re.fullmatch("set_.+_request", name))
    methods = (name.removeprefix("set_").removesuffix("_request") for name in setters)
    return {method: dict(getattr(found, method).requests) for method in methods}


def _own_code(value: Any) -> Iterator[OwnCode]:
    """Yield the user's classes and functions in a kernel, in order."""
    if type(value) is Transformed:
        yield OwnCode(value.fn, value)
        yield from _own_code(value.kernel)
    elif isinstance(value, Kernel):
        if type(value) not in _RECORDS:
            yield OwnCode(type(value), value)
        yield from _own_code(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _own_code(part)
    elif callable(value):
        yield OwnCode(value, None)


def _shapes(kernel: Any) -> list[tuple[int, ...]]:
    params = kernel.params if type(kernel) is Transformed else None
    return [np.shape(leaf) for leaf in jax.tree.leaves(params)]


def _not_in_kernel(code: Any) -> TypeError:
    return TypeError(
        f"save cannot write {code!r}, which is not part of the estimator's present kernel. "
        "Use joblib.dump for this estimator."
    )


def _optimizer_name(optimizer: Any) -> str | None:
    """Return the name of an optax factory, or a note in place of an object of the user's own."""
    if optimizer is None or isinstance(optimizer, str):
        return optimizer
    name = getattr(optimizer, "__name__", "")
    return name if getattr(optax, name, None) is optimizer else _LEFT_OUT
