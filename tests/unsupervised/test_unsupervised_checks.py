import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxsvm import KernelCCA, KernelICA, KernelKMeans, KernelPCA, SupportVectorClustering


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks(
    [SupportVectorClustering(), KernelPCA(), KernelKMeans(2), KernelCCA(), KernelICA()]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
