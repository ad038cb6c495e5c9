"""Run scikit-learn's own tests of its SVMs on this package's estimators, and list the failures.

python experiments/sklearn_tests.py [PYTEST_ARGUMENT ...]

Each failure should concern a private part, a message's wording or a line of docs/differences.md.
"""

import sys

import pytest
from sklearn import svm

import jaxsvm

NAMES = "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC", "LinearSVR"


def main() -> None:
    for name in NAMES:
        setattr(svm, name, getattr(jaxsvm, name))
    # The project's own settings for pytest would turn every warning into an error.
    options = "-c", "/dev/null", "-p", "no:cacheprovider", "-q", "--tb=no", "-rf"
    pytest.main([*options, "--pyargs", "sklearn.svm.tests", *sys.argv[1:]])


if __name__ == "__main__":
    main()
