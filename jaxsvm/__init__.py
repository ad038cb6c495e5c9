"""Support vector machines in JAX that can be compiled, vmapped and differentiated."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxsvm import runtime as runtime  # It notes the process, to tell a later fork from it.
from jaxsvm.io import legacy as _legacy

if TYPE_CHECKING:
    from jaxsvm import datasets, features, kernels, plot, tuning
    from jaxsvm.dual.problem import Status
    from jaxsvm.estimators.auto import AutoSVC, AutoSVR
    from jaxsvm.estimators.compacting import compact, keep_rows
    from jaxsvm.estimators.formulation import FormulationEstimator
    from jaxsvm.estimators.linear import LinearSVC, LinearSVR
    from jaxsvm.estimators.outliers import SVDD, OneClassSVM
    from jaxsvm.estimators.primal import PrimalSVC, PrimalSVR
    from jaxsvm.estimators.search import GradientSearchCV
    from jaxsvm.estimators.svc import SVC, NuSVC
    from jaxsvm.estimators.svr import SVR, NuSVR, QuantileSVR
    from jaxsvm.estimators.unsupervised.clustering import KernelKMeans, SupportVectorClustering
    from jaxsvm.estimators.unsupervised.ica import KernelICA
    from jaxsvm.estimators.unsupervised.pca import KernelCCA, KernelPCA
    from jaxsvm.io.files import load, save
    from jaxsvm.io.libsvm.conversion import read_libsvm, write_libsvm
    from jaxsvm.io.onnx import to_onnx
    from jaxsvm.machines.dual import fit_dual
    from jaxsvm.machines.formulation import Formulation
    from jaxsvm.machines.multiclass import fit_multiclass
    from jaxsvm.machines.outliers import fit_one_class, fit_svdd
    from jaxsvm.machines.quantile import fit_quantile
    from jaxsvm.machines.svc import fit_nu_svc, fit_svc
    from jaxsvm.machines.svr import fit_nu_svr, fit_svr
    from jaxsvm.mesh.placement import shard_rows
    from jaxsvm.sgd.fit import fit_primal

__all__ = [
    "SVC",
    "SVDD",
    "SVR",
    "AutoSVC",
    "AutoSVR",
    "Formulation",
    "FormulationEstimator",
    "GradientSearchCV",
    "KernelCCA",
    "KernelICA",
    "KernelKMeans",
    "KernelPCA",
    "LinearSVC",
    "LinearSVR",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "PrimalSVC",
    "PrimalSVR",
    "QuantileSVR",
    "Status",
    "SupportVectorClustering",
    "compact",
    "datasets",
    "features",
    "fit_dual",
    "fit_multiclass",
    "fit_nu_svc",
    "fit_nu_svr",
    "fit_one_class",
    "fit_primal",
    "fit_quantile",
    "fit_svc",
    "fit_svdd",
    "fit_svr",
    "keep_rows",
    "kernels",
    "load",
    "plot",
    "read_libsvm",
    "save",
    "shard_rows",
    "to_onnx",
    "tuning",
    "write_libsvm",
]

_legacy.register_aliases()

# A name is imported when it is first used, so that a script loads only what it needs.
_NAMES_BY_MODULE = {
    "dual.problem": ["Status"],
    "estimators.auto": ["AutoSVC", "AutoSVR"],
    "estimators.compacting": ["compact", "keep_rows"],
    "io.files": ["load", "save"],
    "estimators.formulation": ["FormulationEstimator"],
    "io.libsvm.conversion": ["read_libsvm", "write_libsvm"],
    "estimators.linear": ["LinearSVC", "LinearSVR"],
    "io.onnx": ["to_onnx"],
    "estimators.outliers": ["SVDD", "OneClassSVM"],
    "estimators.primal": ["PrimalSVC", "PrimalSVR"],
    "estimators.search": ["GradientSearchCV"],
    "estimators.svc": ["SVC", "NuSVC"],
    "estimators.svr": ["SVR", "NuSVR", "QuantileSVR"],
    "estimators.unsupervised.clustering": ["KernelKMeans", "SupportVectorClustering"],
    "estimators.unsupervised.ica": ["KernelICA"],
    "estimators.unsupervised.pca": ["KernelCCA", "KernelPCA"],
    "machines.dual": ["fit_dual"],
    "machines.formulation": ["Formulation"],
    "machines.multiclass": ["fit_multiclass"],
    "machines.outliers": ["fit_one_class", "fit_svdd"],
    "mesh.placement": ["shard_rows"],
    "machines.quantile": ["fit_quantile"],
    "machines.svc": ["fit_nu_svc", "fit_svc"],
    "machines.svr": ["fit_nu_svr", "fit_svr"],
    "sgd.fit": ["fit_primal"],
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")
    module = next((module for module, names in _NAMES_BY_MODULE.items() if name in names), name)
    found = import_module(f"jaxsvm.{module}")
    return globals().setdefault(name, found if module == name else getattr(found, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
