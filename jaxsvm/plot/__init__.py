"""Pictures of estimators, pipelines, searches and the functions' machines.

Each function draws on `ax`, or on a new figure, and returns the axes. They need matplotlib, which
the `plot` extra installs.
"""

from jaxsvm.plot.diagnostics import convergence, explanation, relevances, surface
from jaxsvm.plot.predictions import boundary, overlay, tube

__all__ = ["boundary", "convergence", "explanation", "overlay", "relevances", "surface", "tube"]
