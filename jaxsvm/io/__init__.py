"""Storing a fitted estimator: in a file of our own, for LIBSVM, or as an ONNX graph."""
