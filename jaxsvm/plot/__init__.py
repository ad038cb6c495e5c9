"""Pictures of estimators, pipelines, searches and the functions' machines.

Each function draws on `ax`, or on a new figure, and returns the axes. They need matplotlib, which
the `plot` extra installs.
"""

from jaxsvm.plot.boundaries import boundary, overlay
from jaxsvm.plot.progress import convergence
from jaxsvm.plot.searches import relevances, surface
from jaxsvm.plot.tubes import tube

__all__ = ["boundary", "convergence", "overlay", "relevances", "surface", "tube"]
