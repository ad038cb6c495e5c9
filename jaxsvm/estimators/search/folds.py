"""The folds of a search: the rows, the weights and the other arguments of `fit` that each gets."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

from jaxsvm.estimators import inputs, labels
from jaxsvm.estimators.search.tunable import Data
from jaxsvm.estimators.steps import Steps


class Metadata(NamedTuple):
    """The keyword arguments of a search's `fit`, sorted by the method that gets them."""

    fit: dict[str, Any]
    score: dict[str, dict[str, Any]]  # The arguments of each scorer, under its name.
    split: dict[str, Any]
    weights: np.ndarray | None  # For the SVM alone, whatever steps come before it.

    @classmethod
    def of(
        cls, params: dict[str, Any], estimator: Any, scorers: dict[str, Any], cv: Any, n: int
    ) -> Self:
        """Deal out the arguments as `GridSearchCV` does, for data of n rows.

        Unless the SVM has a request for `sample_weight`, it goes to the SVM and to the scorers.
        Unless anything has a request for `groups`, it goes to the splitter.
        """
        params = {name: value for name, value in params.items() if value is not None}
        routes, svm = get_config()["enable_metadata_routing"], Steps(estimator).last
        router = router_of("GradientSearchCV", estimator, scorers, cv) if routes else None
        unasked = {"sample_weight", "groups"}
        if router is not None:
            unasked -= router.consumes("fit", params.keys() & {"groups"})
            if svm.get_metadata_routing().fit.requests["sample_weight"] is not None:
                unasked.remove("sample_weight")
        own = {name: params.pop(name) for name in unasked & params.keys()}
        fit, split = params, {}
        if router is not None:
            router.validate_metadata(method="fit", params=params)
            routed = router.route_params(caller="fit", params=params)
            fit, split = routed.estimator.fit, routed.splitter.split
        if "groups" in own:
            split["groups"] = own["groups"]
        weights = None
        if "sample_weight" in own and n:
            weights = inputs.row_weights(own["sample_weight"], n)
        score = {
            name: for_scorer(scorer, svm, params if routes else {}, weights)
            for name, scorer in scorers.items()
        }
        return cls(dict(fit), score, dict(split), weights)


def for_scorer(
    scorer: Any, svm: Any, params: dict[str, Any], weights: np.ndarray | None
) -> dict[str, Any]:
    """Choose a scorer's arguments. It gets `weights` unless it declines them, or gets others."""
    if get_config()["enable_metadata_routing"]:
        router = router_of("GradientSearchCV", None, {"score": scorer}, None)
        params = dict(router.route_params(caller="score", params=params).scorer_score.score)
        routing = get_routing_for_object(scorer)
        # The default scorer of a Pipeline has the Pipeline's routes, which end at the SVM.
        request = svm.get_metadata_routing() if isinstance(routing, MetadataRouter) else routing
        if request.score.requests.get("sample_weight") is False:
            return params
    return params if weights is None else {"sample_weight": weights} | params


def router_of(owner: Any, estimator: Any, scorers: dict[str, Any], cv: Any) -> MetadataRouter:
    """Describe to scikit-learn how a search passes its arguments on."""
    scores = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
    return (
        MetadataRouter(owner=owner)
        .add(estimator=estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        .add(**{f"scorer_{name}": one for name, one in scorers.items()}, method_mapping=scores)
        .add(splitter=cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    )


def _of_rows(params: dict[str, Any], index: np.ndarray, n: int) -> dict[str, Any]:
    """Keep only these rows of each argument that has an entry for each of the n rows."""
    return {
        name: _safe_indexing(value, index) if inputs.shape_of(value)[:1] == (n,) else value
        for name, value in params.items()
    }


class Fold(NamedTuple):
    """One split of the data, with the steps before the SVM fitted on its training part."""

    split: tuple[np.ndarray, np.ndarray]  # The positions of the training and the held-out rows.
    steps: Steps
    training: Data  # As the SVM sees it.
    held_out: Data  # Likewise.
    scored: tuple[Any, np.ndarray, dict[str, Any]]  # X, y, and each scorer's keyword arguments.

    def by_position(self, train: np.ndarray, test: np.ndarray) -> "Fold":
        """Replace the rows by these positions in a stored matrix, and drop the earlier steps."""
        training = self.training._replace(X=train[:, None])
        held_out = self.held_out._replace(X=test[:, None])
        scored = held_out.X, *self.scored[1:]
        return Fold(self.split, Steps(self.steps.last), training, held_out, scored)


def of_present_classes(class_weight: Any, y: np.ndarray) -> Any:
    """Drop the weights of the classes that y lacks."""
    if not isinstance(class_weight, dict):
        return class_weight
    seen = np.unique(y).tolist()
    return {label: weight for label, weight in class_weight.items() if label in seen}


def splitter_of(cv: Any, stratified: bool, grouped: bool, random_state: Any) -> Any:
    """Turn a number of folds into a shuffling splitter, which keeps any groups together."""
    if not (isinstance(cv, Integral) or (cv is None and grouped)):
        return cv
    kinds = (GroupKFold, StratifiedGroupKFold) if grouped else (KFold, StratifiedKFold)
    return kinds[stratified](5 if cv is None else cv, shuffle=True, random_state=random_state)


def seen_by_last(
    steps: Steps, X: Any, y: np.ndarray, params: dict[str, Any], weights: np.ndarray | None
) -> tuple[Steps, Data]:
    """Fit the steps before the SVM. Return them, and the data that they hand to the SVM."""
    steps, (X, y, routed) = steps.fit_earlier(X, y, params)
    # The estimator's own check has the better message for data without rows.
    own = inputs.row_weights(routed, len(y)) if len(y) else np.ones(0)
    return steps, Data(X, np.ravel(y), own if weights is None else own * weights)


def make_folds(
    steps: Steps,
    X: Any,
    y: np.ndarray,
    metadata: Metadata,
    splits: Iterable[tuple[Any, Any]],
    main: str,
) -> list[Fold]:
    """Fit the earlier steps on each training part. Rows without weight are left out.

    The smooth loss weighs the held-out rows as the scorer called `main` does.
    """
    n, folds = len(y), []
    weights = np.ones(n) if metadata.weights is None else metadata.weights
    costs = weights * _stated_weights(steps.last, y)
    # A row without weight still counts for a scorer that has declined the weights.
    counts = (weights > 0) | any(
        own.get("sample_weight") is not weights for own in metadata.score.values()
    )
    for split in splits:
        train, test = (np.arange(n)[part] for part in split)
        train, test = train[costs[train] > 0], test[counts[test]]
        if is_classifier(steps.last) and len(np.unique(y[train])) < 2:
            raise ValueError(
                "A training fold has only 1 class. Give each class more rows, or change cv."
            )
        if not len(test):
            raise ValueError("Each fold of cv must validate on a row with weight above zero.")
        X_train, X_test = (_safe_indexing(X, index) for index in (train, test))
        if get_tags(steps.whole).input_tags.pairwise:
            X_train, X_test = (inputs.any_rows(part) for part in (X_train, X_test))
            X_train, X_test = (_safe_indexing(part, train, axis=1) for part in (X_train, X_test))
        params = _of_rows(metadata.fit, train, n)
        own, training = seen_by_last(steps, X_train, y[train], params, weights[train])
        arguments = {name: _of_rows(own, test, n) for name, own in metadata.score.items()}
        scored = X_test, y[test], arguments
        held_weights = inputs.row_weights(arguments[main].get("sample_weight"), len(test))
        held_out = Data(own.transform(X_test), own.transform_targets(y[test]), held_weights)
        folds.append(Fold((train, test), own, training, held_out, scored))
    return folds


def _stated_weights(model: Any, y: np.ndarray) -> Any:
    if not isinstance(getattr(model, "class_weight", None), dict):
        return 1
    classes, codes = np.unique(y, return_inverse=True)
    return labels.stated_weights(model.class_weight, classes)[codes]
