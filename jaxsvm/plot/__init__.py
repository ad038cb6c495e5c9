"""Pictures of estimators, pipelines, searches and the functions' machines.

Each function draws on `ax`, or on a new figure, and returns the axes. They need matplotlib, which
the `plot` extra installs. `explore` returns a notebook widget, and needs the `notebooks` extra.
"""

from jaxsvm.plot.diagnostics import convergence, explanation, relevances, surface
from jaxsvm.plot.exploring import explore
from jaxsvm.plot.predictions import boundary, overlay, tube

__all__ = [
    "boundary",
    "convergence",
    "explanation",
    "explore",
    "overlay",
    "relevances",
    "surface",
    "tube",
]
