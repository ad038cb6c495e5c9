# The public names. Type checkers read this file, and `__init__.py` imports from it on demand.

from jaxsvm import datasets as datasets
from jaxsvm import features as features
from jaxsvm import kernels as kernels
from jaxsvm import plot as plot
from jaxsvm import tuning as tuning
from jaxsvm.dual.problem import Status as Status
from jaxsvm.estimators.auto import AutoSVC as AutoSVC
from jaxsvm.estimators.auto import AutoSVR as AutoSVR
from jaxsvm.estimators.compacting import compact as compact
from jaxsvm.estimators.compacting import keep_rows as keep_rows
from jaxsvm.estimators.formulation import FormulationEstimator as FormulationEstimator
from jaxsvm.estimators.linear import LinearSVC as LinearSVC
from jaxsvm.estimators.linear import LinearSVR as LinearSVR
from jaxsvm.estimators.local import LocalSVC as LocalSVC
from jaxsvm.estimators.local import LocalSVR as LocalSVR
from jaxsvm.estimators.outliers import SVDD as SVDD
from jaxsvm.estimators.outliers import OneClassSVM as OneClassSVM
from jaxsvm.estimators.primal import PrimalSVC as PrimalSVC
from jaxsvm.estimators.primal import PrimalSVR as PrimalSVR
from jaxsvm.estimators.search import GradientSearchCV as GradientSearchCV
from jaxsvm.estimators.svc import SVC as SVC
from jaxsvm.estimators.svc import NuSVC as NuSVC
from jaxsvm.estimators.svr import SVR as SVR
from jaxsvm.estimators.svr import NuSVR as NuSVR
from jaxsvm.estimators.svr import QuantileSVR as QuantileSVR
from jaxsvm.estimators.unsupervised.clustering import KernelKMeans as KernelKMeans
from jaxsvm.estimators.unsupervised.clustering import (
    SupportVectorClustering as SupportVectorClustering,
)
from jaxsvm.estimators.unsupervised.ica import KernelICA as KernelICA
from jaxsvm.estimators.unsupervised.pca import KernelCCA as KernelCCA
from jaxsvm.estimators.unsupervised.pca import KernelPCA as KernelPCA
from jaxsvm.io.files import load as load
from jaxsvm.io.files import save as save
from jaxsvm.io.libsvm.conversion import read_libsvm as read_libsvm
from jaxsvm.io.libsvm.conversion import write_libsvm as write_libsvm
from jaxsvm.io.onnx import to_onnx as to_onnx
from jaxsvm.machines.dual import fit_dual as fit_dual
from jaxsvm.machines.formulation import Formulation as Formulation
from jaxsvm.machines.multiclass import fit_multiclass as fit_multiclass
from jaxsvm.machines.outliers import fit_one_class as fit_one_class
from jaxsvm.machines.outliers import fit_svdd as fit_svdd
from jaxsvm.machines.quantile import fit_quantile as fit_quantile
from jaxsvm.machines.svc import fit_nu_svc as fit_nu_svc
from jaxsvm.machines.svc import fit_svc as fit_svc
from jaxsvm.machines.svr import fit_nu_svr as fit_nu_svr
from jaxsvm.machines.svr import fit_svr as fit_svr
from jaxsvm.mesh.placement import shard_rows as shard_rows
from jaxsvm.sgd.fit import fit_primal as fit_primal
