"""An ONNX graph under construction, and tensors whose arithmetic adds nodes to it."""

import math
from collections.abc import Callable
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from jaxsvm.kernels.matrix import Matrix, dense

_OPSETS, _IR_VERSION = {"": 15, "ai.onnx.ml": 2}, 8  # Those of ONNX 1.10, from 2021.
_MAX_BYTES = 2**31 - 2**26  # A protocol buffer holds 2 GB, and the nodes need some of that.

# A tensor's kind of number, and its axes if they are known.
_Type = tuple[int, tuple[None, ...] | None]
_NUMBERS: _Type = TensorProto.DOUBLE, None


def _operator(kind: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def apply(tensor: "Tensor", other: Any) -> "Tensor":
        other = other if isinstance(other, Tensor) else np.asarray(other, np.float64)
        return tensor.graph.node(kind, *((other, tensor) if reflected else (tensor, other)))

    return apply


class Tensor:
    """A value in a graph. The numbers that it meets in arithmetic become float64 constants."""

    # This makes `array * tensor` reach `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __gt__, __ge__ = _operator("Less"), _operator("Greater"), _operator("GreaterOrEqual")
    __pow__, equals = _operator("Pow"), _operator("Equal")
    # With MatMul, onnxruntime would merge a nearby factor into the product, rounded to float32.
    __matmul__ = _operator("Gemm")

    def __neg__(self) -> "Tensor":
        return self.op("Neg")

    def __abs__(self) -> "Tensor":
        return self.op("Abs")

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Tensor":
        """Apply the operator of this name, with this tensor as its first input."""
        return self.graph.node(kind, self, *others, **attributes)

    def take(self, index: Any, axis: int = 1) -> "Tensor":
        index = index if isinstance(index, Tensor) else np.asarray(index, np.int64)
        return self.op("Gather", index, axis=axis)

    def sum(self, axis: int = 1, keepdims: bool = True) -> "Tensor":
        return self.op("ReduceSum", np.array([axis], np.int64), keepdims=int(keepdims))

    def with_axis(self, axis: int) -> "Tensor":
        return self.op("Unsqueeze", np.array([axis], np.int64))

    def as_float(self) -> "Tensor":
        return self.op("Cast", to=TensorProto.DOUBLE)

    def as_index(self) -> "Tensor":
        return self.op("Cast", to=TensorProto.INT64)

    def looked_up(self, places: dict[str, int]) -> "Tensor":
        """Replace each string by its integer, or by −1."""
        table = dict(keys_strings=list(places), values_int64s=list(places.values()))
        return self.op("LabelEncoder", domain="ai.onnx.ml", default_int64=-1, **table)

    def clip(self, low: float, high: float) -> "Tensor":
        """Limit the values, and keep NaN as NaN, which the operator Clip does not promise."""
        return where(self < low, low, where(self > high, high, self))


class Output(NamedTuple):
    """A result of the graph, with the shape and type that the model declares for it."""

    tensor: Tensor
    shape: tuple[int, ...] = ()  # That of one row's result.
    kind: int = TensorProto.DOUBLE


class Graph:
    """The inputs, nodes and constants of a graph so far."""

    def __init__(self) -> None:
        self._inputs: dict[str, ValueInfoProto] = {}
        self._nodes: list[NodeProto] = []
        self._constants: dict[object, TensorProto] = {}
        self._names, self._bytes = (f"jaxsvm/{number}" for number in count()), 0

    def input(self, name: str, dtype: np.dtype, *shape: int | None) -> Tensor:
        """Add an input, of which each row has this shape."""
        if name in ("", "prediction", "decision", "probabilities") or name.startswith("jaxsvm/"):
            raise ValueError(f"An ONNX input cannot be called {name!r}. Rename the column.")
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        self._inputs[name] = helper.make_tensor_value_info(name, kind, ["n", *shape])
        return Tensor(self, name)

    def node(self, kind: str, *inputs: Any, results: int = 1, **attributes: Any) -> Tensor:
        """Add a node, and give its first result. Inputs that are no tensors become constants."""
        given = [(one if isinstance(one, Tensor) else self.constant(one)).name for one in inputs]
        names = [next(self._names) for _ in range(results)]
        self._nodes.append(helper.make_node(kind, given, names, **attributes))
        return Tensor(self, names[0])

    def constant(self, values: Any) -> Tensor:
        """Add a constant. Equal arrays are stored once, since a kernel's parts share their rows."""
        array = np.asarray(values, order="C")
        key = array.dtype, array.shape, sha256(array.data).digest()
        if key not in self._constants:
            self._bytes += array.nbytes
            _check_size(self._bytes, array.shape)
            self._constants[key] = numpy_helper.from_array(array, next(self._names))
        return Tensor(self, self._constants[key].name)

    def scan(self, step: Callable[..., Tensor], start: Tensor, *sequences: Any) -> Tensor:
        """Repeat state = step(state, *slices), for the slices along the sequences' first axis."""
        body = self._body(
            lambda *given: [step(*given)], [_NUMBERS] * (1 + len(sequences)), [_NUMBERS]
        )
        return self.node("Scan", start, *sequences, body=body, num_scan_inputs=len(sequences))

    def loop(self, step: Callable[[Tensor], list[Tensor]], start: Tensor, most: int) -> Tensor:
        """Repeat again, matrix = step(matrix), while `again` is true, at most `most` times."""
        number, again = (TensorProto.INT64, ()), (TensorProto.BOOL, ())
        state = TensorProto.DOUBLE, (None, None)
        body = self._body(lambda *given: step(given[2]), [number, again, state], [again, state])
        return self.node("Loop", np.int64(most), np.True_, start, body=body)

    def _body(
        self, function: Callable[..., list[Tensor]], takes: list[_Type], gives: list[_Type]
    ) -> GraphProto:
        """Build the subgraph of a loop from a function, whose arguments have these types."""
        outer, self._nodes = self._nodes, []
        arguments = [Tensor(self, next(self._names)) for _ in takes]
        results = function(*arguments)
        inputs, outputs = (
            [
                helper.make_tensor_value_info(tensor.name, *kind)
                for tensor, kind in zip(*side, strict=True)
            ]
            for side in ((arguments, takes), (results, gives))
        )
        body, self._nodes = helper.make_graph(self._nodes, results[0].name, inputs, outputs), outer
        return body

    def model(self, name: str, outputs: dict[str, Output]) -> ModelProto:
        """Finish the graph as an ONNX model with these outputs."""
        results = []
        for key, (tensor, shape, kind) in outputs.items():
            self._nodes.append(helper.make_node("Identity", [tensor.name], [key]))
            results.append(helper.make_tensor_value_info(key, kind, ["n", *shape]))
        domains = sorted({node.domain for node in self._nodes})
        model = helper.make_model(
            helper.make_graph(self._nodes, name, [*self._inputs.values()], results),
            opset_imports=[helper.make_opsetid(domain, _OPSETS[domain]) for domain in domains],
            ir_version=_IR_VERSION,
            producer_name="jaxsvm",
        )
        model.graph.initializer.extend(self._constants.values())
        return model


def where(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    sides = (one if isinstance(one, Tensor) else np.float64(one) for one in (if_true, if_false))
    return condition.op("Where", *sides)


def beside(*parts: Tensor, axis: int = 1) -> Tensor:
    """Concatenate tensors along an axis."""
    return parts[0].op("Concat", *parts[1:], axis=axis)


def repeated(row: np.ndarray, like: Tensor) -> Tensor:
    """Repeat `row` once for each row of the matrix `like`."""
    return like.take([0]) * 0 + row


def stored(matrix: Matrix) -> np.ndarray:
    """Make a matrix dense, as ONNX needs it, or raise if no model could hold the result."""
    _check_size(8 * math.prod(matrix.shape), matrix.shape)
    return np.asarray(dense(matrix), np.float64)


def _check_size(size: int, shape: tuple[int, ...]) -> None:
    if size > _MAX_BYTES:
        raise ValueError(
            f"With a dense array of shape {shape}, the model would be past ONNX's limit of 2 GB. "
            "It needs fewer columns or fewer support vectors."
        )
