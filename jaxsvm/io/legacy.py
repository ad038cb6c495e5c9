"""What the files and pickles of earlier releases need in order to open.

A *state* is the dict of one object's attributes, as a file or a pickle holds it. Each function in
`_UPGRADES` takes the state of any object to the next format, and leaves alone a state that it does
not concern. A new parameter, or a new field that has a default, needs no such function.

Every layer may import this module, and so does `import jaxsvm`. It therefore imports NumPy and the
rest of the package only inside its functions.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

FORMAT = 8  # The format that this release writes.

State = dict[str, Any]

# A pickle names the module of each of its classes, and these have moved since.
MOVED_MODULES = {
    "dual.joint.solver": "dual.joint_solver",
    "estimators.auto.estimator": "estimators.auto",
    "estimators.libsvm.coupling": "machines.calibration",
    "estimators.quantile": "estimators.svr",
    "estimators.unsupervised.cca": "estimators.unsupervised.pca",
    "estimators.unsupervised.kmeans": "estimators.unsupervised.clustering",
    "kernels.text.strings": "kernels.strings",
    "kernels.text.trees": "kernels.trees",
    "machines.nu_svc": "machines.svc",
    "machines.predictor": "machines.model",
    "primal.descent": "sgd.trainer",
    "primal.fit": "sgd.fit",
    "primal.frame": "sgd.scaling",
    "primal.maps": "features",
    "primal.stream": "sgd.stream",
}

# These classes have another name or module than the rest of their former module. If that module
# still exists, it needs the line `__getattr__ = legacy.former_classes(__name__)`.
RENAMED_CLASSES = {
    "estimators.auto.columns.Curve": "estimators.auto.numbers.Curve",
    "machines.ensembles.OneAgainstOne": "machines.pairs.OneAgainstOne",
    "machines.predictor.Remainder": "io.legacy.Remainder",
}


class Remainder(NamedTuple):
    """What a compact estimator of format 7 had in place of its machine."""

    offset: Any
    origin: Any = None
    dense: bool = True
    balanced: bool = False
    present: Any = None
    similarity: float | None = None
    coef: Any = None
    any_width: bool = False
    unused: Any = None


def former_classes(module: str) -> Callable[[str], Any]:
    """Make the `__getattr__` with which this module finds the classes that it once had."""
    former = module.removeprefix("jaxsvm.")

    def find(name: str) -> Any:
        moved = f"{MOVED_MODULES[former]}.{name}" if former in MOVED_MODULES else None
        if name.startswith("__") or not (path := RENAMED_CLASSES.get(f"{former}.{name}", moved)):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _imported(path)

    return find


def register_aliases() -> None:
    """Make the former names of modules importable. Each imports its successor only when asked."""
    for former in MOVED_MODULES:
        alias = sys.modules[f"jaxsvm.{former}"] = ModuleType(f"jaxsvm.{former}")
        vars(alias)["__getattr__"] = former_classes(alias.__name__)


def renamed_class(name: str) -> Any:
    """Find the class that a file knows by this former name, or raise a `KeyError`."""
    return _imported({old.rpartition(".")[2]: new for old, new in RENAMED_CLASSES.items()}[name])


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"jaxsvm.{module}"), name)


def stamped(state: State, version: int = FORMAT) -> State:
    """Note the format in a state that is to be pickled."""
    return state | {"_format": version}


def current(state: State) -> State:
    """Bring a state to the present format. One without a stamp may be of any format up to 7."""
    state = dict(state)
    if (version := state.pop("_format", 1)) > FORMAT:
        raise ValueError(
            f"This pickle has format {version}, and this jaxsvm reads formats 1 to {FORMAT}. "
            "It was written by a newer jaxsvm: upgrade to load it."
        )
    for since, upgrade in _UPGRADES:
        if version < since:
            state = upgrade(state)
    return state


def _private_machine(state: State) -> State:
    """Move an estimator's machine from its public name, which is now a property."""
    return {"_machine" if name == "machine_" else name: value for name, value in state.items()}


def _margin_set(state: State) -> State:
    """Rename a field of a `Solution`."""
    return {"margin_set" if name == "anchors" else name: value for name, value in state.items()}


def _unpadded_pairs(state: State) -> State:
    """Convert a machine for pairs of classes, or a stack of such machines.

    It had a QP for each pair, with every class padded to the largest and listed in `members`.
    """
    if not state.keys() >= {"members", "binaries"}:
        return state
    import jax
    import numpy as np

    from jaxsvm.machines.pairs import class_pairs
    from jaxsvm.runtime.arrays import namespace

    members, binaries = state.pop("members"), state["binaries"]
    xp, (*stack, k, size) = namespace(members), members.shape
    n, (first, second) = jax.tree.leaves(state["rows"])[0].shape[len(stack)], class_pairs(k)
    rows = np.asarray(members)[..., np.c_[first, second], :]

    def placed(values: Any, index: np.ndarray, length: int, blank: int = 0) -> Any:
        whole = np.full((*stack, length + 1), blank, values.dtype)
        index = np.where(rows < n, index, length).reshape(*stack, -1)
        np.put_along_axis(whole, index, np.reshape(values, index.shape), -1)
        return xp.asarray(whole[..., :-1])

    def by_rival(values: Any) -> Any:
        variables = np.c_[second - 1, first][..., None] * n + rows
        return placed(values, variables, (k - 1) * n).reshape(*stack, k - 1, n)

    problem, solution = binaries.problem, binaries.solution
    limits, sums = np.asarray(problem.upper - problem.lower), np.asarray(problem.totals)
    # With C = 1 a row's weight is its bound. The pairs that allow it all have the same nu.
    nu = (2 * sums[..., -1] / np.where(limits.any(-1), limits.sum(-1), 1)).max(-1)
    classes = np.broadcast_to(np.c_[first, second][..., None], rows.shape)
    solution = solution._replace(
        coef=by_rival(solution.coef), margin_set=by_rival(solution.margin_set)
    )
    return state | dict(
        binaries=type(binaries)(None, solution, None),
        labels=placed(classes, rows, n, k),
        weights=placed(limits, rows, n),
        setting=xp.asarray(nu if binaries.n_groups == 2 else np.ones_like(nu)),
        class_size=size,
    )


def _search_times(state: State) -> State:
    """Give a search's results the columns of `GridSearchCV`, with NaN for the unknown times."""
    if "cv_results_" not in state or "multimetric_" in state:
        return state
    import numpy as np

    names = "mean_fit_time", "std_fit_time", "mean_score_time", "std_score_time"
    results = {name: np.full(len(state["history_"]), np.nan) for name in names}
    state["cv_results_"] = results = results | state["cv_results_"]
    several = isinstance(state.get("scoring"), list | tuple | set | dict)
    state["multimetric_"] = several or sum(name.startswith("mean_test_") for name in results) > 1
    return state | ({"refit_time_": np.nan} if "best_estimator_" in state else {})


def _unknown_centre(state: State) -> State:
    """Note that a linear or primal estimator does not know where its training rows lay."""
    if "coef_" in state:
        return {"_centre": None, "_spread": None} | state
    return {"_centre": None} | state if "_map" in state else state


def _static_floats(state: State) -> State:
    """Keep the Python floats of a `Transformed` kernel static, since its `fn` may rely on that."""
    return {"_traces_floats": False} | state if state.keys() >= {"fn", "params"} else state


def _splitter_arguments(state: State) -> State:
    """Find the `n_splits` of a repeated splitter, of which a file held the attributes."""
    return state | state.get("cvargs", {})


def _member_rows(state: State) -> State:
    """Let a clustering hold the rows of its members, which it read from the machine of its ball."""
    if "svdd_" in state:
        state.setdefault("_member_rows", state["svdd_"]._machine.rows[state["_members"] >= 0])
    return state


def _explicit_model(state: State) -> State:
    """Build a dual estimator's `Model`, in place of the attributes that are now read from it."""
    if "support_vectors_" not in state:
        return state
    import numpy as np

    from jaxsvm.kernels.matrix import dense
    from jaxsvm.machines.model import Model

    names = "support_vectors_", "support_", "dual_coef_", "n_support_", "intercept_", "_compact"
    vectors, support, coef, counts, _, rest = (state.pop(name, None) for name in names)
    if rest is None:
        model = Model.of(machine := state["_machine"], state["kernel_"])
        # With a precomputed kernel the attribute was empty, and the model has what it needs.
        vectors = model.vectors if vectors.shape == (0, 0) else vectors
        return state | {"_model": replace(model, vectors=vectors, origin=machine.origin)}

    fields = rest._asdict()
    present, fields["primal"] = fields.pop("present"), fields.pop("coef")
    fields["absent"] = None if present is None or present.all() else ~present
    if state["_training_rows"] is not None:
        # A function kernel's rows were in the order of X, unless there were pairs of classes.
        in_order = support.argsort().argsort()
        state["_support_columns"] = in_order if present is None else np.arange(len(support))
    return state | {
        "_model": Model(state["kernel_"], vectors, support, dense(coef), counts, **fields)
    }


def _unvalidated(state: State) -> State:
    """Note that an Auto estimator has no held-out results, and give it rows to explain against."""
    if not state.keys() >= {"_columns", "_model"} or "_background" in state:
        return state
    import numpy as np

    from jaxsvm.estimators.auto.explaining import background

    vectors = np.asarray(state["_model"].support_vectors_)
    state["_background"] = background(vectors, vectors.sum(0) / max(len(vectors), 1))
    classes = state.get("classes_")
    shape = state["_model"].shape_fit_[:1] + (() if classes is None else classes.shape)
    state["n_samples_used_"] = shape[0]
    state |= {"best_score_": np.nan, "validation_predictions_": np.full(shape, np.nan)}
    return state | ({"_spread": None} if classes is None else {})


# Each function, after the first format that no longer needs it.
_UPGRADES = (
    (4, _private_machine),
    (4, _unpadded_pairs),
    (8, _margin_set),
    (8, _search_times),
    (8, _unknown_centre),
    (8, _static_floats),
    (8, _splitter_arguments),
    (8, _member_rows),
    (8, _explicit_model),
    (8, _unvalidated),
)
