"""Who gets the keyword arguments of a search's `fit`: the estimator, the scorer or the splitter."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn import get_config
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from jaxsvm.estimators import inputs


class Metadata(NamedTuple):
    fit: dict[str, Any]
    score: dict[str, Any]
    split: dict[str, Any]
    weights: np.ndarray | None  # For the SVM alone, whatever steps come before it.

    @classmethod
    def of(
        cls, params: dict[str, Any], make_router: Callable[[], MetadataRouter], svm: Any, n: int
    ) -> Self:
        """As `GridSearchCV` deals them out.

        Unless the SVM has a request for it, `sample_weight` goes to the SVM and to the scorer.
        Unless anything has one, `groups` goes to the splitter.
        """
        params = {name: value for name, value in params.items() if value is not None}
        router = make_router() if get_config()["enable_metadata_routing"] else None
        unasked = {"sample_weight", "groups"}
        if router is not None:
            unasked -= router.consumes("fit", params.keys() & {"groups"})
            if svm.get_metadata_routing().fit.requests["sample_weight"] is not None:
                unasked.remove("sample_weight")
        own = {name: params.pop(name) for name in unasked & params.keys()}
        fit, score, split = params, {}, {}
        if router is not None:
            router.validate_metadata(method="fit", params=params)
            routed = router.route_params(caller="fit", params=params)
            fit, score, split = routed.estimator.fit, routed.scorer.score, routed.splitter.split
        weights = None
        if "sample_weight" in own and n:
            score["sample_weight"] = weights = inputs.row_weights(own["sample_weight"], n)
        if "groups" in own:
            split["groups"] = own["groups"]
        return cls(dict(fit), dict(score), dict(split), weights)


def router_of(owner: object, estimator: object, scorer: object, cv: object) -> MetadataRouter:
    scores = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
    return (
        MetadataRouter(owner=owner)
        .add(estimator=estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        .add(scorer=scorer, method_mapping=scores)
        .add(splitter=cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    )


def of_rows(params: dict[str, Any], index: np.ndarray, n: int) -> dict[str, Any]:
    """With only these rows of each argument that has one entry for each of the n."""
    return {
        name: _safe_indexing(value, index) if inputs.shape_of(value)[:1] == (n,) else value
        for name, value in params.items()
    }
