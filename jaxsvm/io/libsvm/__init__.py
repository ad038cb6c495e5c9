"""LIBSVM's model file, to and from a fitted estimator."""
