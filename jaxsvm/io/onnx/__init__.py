"""`to_onnx`, which restates a fitted estimator's predictions in ONNX's standard operators."""

from jaxsvm.io.onnx.export import to_onnx

__all__ = ["to_onnx"]
