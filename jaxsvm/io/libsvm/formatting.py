"""From a `Model` to the lines of its file. Python prints the digits that give a float back."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from jaxsvm.io.libsvm.model import Model


def lines(model: Model) -> Iterator[str]:
    """In the order that LIBSVM writes, which needs nr_class before the lists that it sizes."""
    header = {
        "svm_type": model.svm_type,
        "kernel_type": model.kernel_type,
        **model.parameters,
        "nr_class": len(model.coef) + 1,
        "total_sv": model.vectors.shape[0],
        "rho": model.rho,
        "label": model.labels,
        **model.probability,
        "nr_sv": model.counts,
    }
    for key, value in header.items():
        if words := np.ravel(value).tolist():
            yield f"{key} {' '.join(map(str, words))}\n"
    yield "SV\n"
    vectors = model.vectors.copy()
    vectors.sum_duplicates()  # This also sorts the indices, which LIBSVM relies on.
    vectors.eliminate_zeros()
    for coef, (start, end) in zip(model.coef.T, pairwise(vectors.indptr), strict=True):
        columns, values = vectors.indices[start:end].tolist(), vectors.data[start:end].tolist()
        entries = (f"{column + 1}:{value}" for column, value in zip(columns, values, strict=True))
        yield " ".join([*map(str, coef.tolist()), *entries]) + "\n"
