"""What the files and pickles of earlier releases need in order to open."""

import sys
from importlib import import_module
from types import ModuleType

# A pickle names the module of each of its classes, and these have moved since.
MOVED_MODULES = {
    "dual.joint.solver": "dual.joint_solver",
    "estimators.libsvm.coupling": "machines.calibration",
    "estimators.quantile": "estimators.svr",
    "estimators.unsupervised.cca": "estimators.unsupervised.pca",
    "estimators.unsupervised.kmeans": "estimators.unsupervised.clustering",
    "kernels.text.strings": "kernels.strings",
    "kernels.text.trees": "kernels.trees",
    "machines.nu_svc": "machines.svc",
    "primal.descent": "sgd.trainer",
    "primal.fit": "sgd.fit",
    "primal.frame": "sgd.scaling",
    "primal.maps": "features",
    "primal.stream": "sgd.stream",
}


class _Alias(ModuleType):
    """A module under its former name, which is imported only when a pickle asks for a class."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        moved = MOVED_MODULES[self.__name__.removeprefix("jaxsvm.")]
        return getattr(import_module(f"jaxsvm.{moved}"), name)


def register_aliases() -> None:
    """Make the former names of modules importable."""
    for former in MOVED_MODULES:
        sys.modules[f"jaxsvm.{former}"] = _Alias(f"jaxsvm.{former}")
