"""Who gets the keyword arguments of a search's `fit`: the estimator, a scorer or the splitter."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn import get_config
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

from jaxsvm.estimators import inputs
from jaxsvm.estimators.steps import Steps


class Metadata(NamedTuple):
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
    scores = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
    return (
        MetadataRouter(owner=owner)
        .add(estimator=estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        .add(**{f"scorer_{name}": one for name, one in scorers.items()}, method_mapping=scores)
        .add(splitter=cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    )


def of_rows(params: dict[str, Any], index: np.ndarray, n: int) -> dict[str, Any]:
    """With only these rows of each argument that has one entry for each of the n."""
    return {
        name: _safe_indexing(value, index) if inputs.shape_of(value)[:1] == (n,) else value
        for name, value in params.items()
    }
