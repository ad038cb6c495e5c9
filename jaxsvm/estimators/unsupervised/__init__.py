"""The estimators over `jaxsvm.unsupervised`."""
