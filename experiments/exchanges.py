"""What a compiled program holds on each device, and what its devices send to each other."""

import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxsvm

COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
CALLED = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|\S+)")


class Traffic(NamedTuple):
    collectives: int
    bytes: int  # that each device receives as their results


def compiled_fit(n: int, features: int, devices: int, **options: Any) -> Any:
    """`fit_svc` in float32, from shapes alone, so that n may be more than memory holds."""
    mesh = Mesh(jax.devices()[:devices], ("rows",))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    shapes = (n, features), (n,), (n,), (n,)

    def fit(X: jax.Array, y: jax.Array, weights: jax.Array, init: jax.Array) -> Any:
        kernel = jaxsvm.kernels.RBF(1 / features)
        return jaxsvm.fit_svc(kernel, X, y, sample_weight=weights, init=init, mesh=mesh, **options)

    arrays = (jax.ShapeDtypeStruct(shape, np.float32, sharding=by_rows) for shape in shapes)
    return jax.jit(fit).lower(*arrays).compile()


def memory(program: Any) -> int:
    """Bytes on each device."""
    used = program.memory_analysis()
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def sizes(text: str) -> list[int]:
    """The bytes of each collective's result, in some of a program's text."""
    arrays = (re.findall(r"[a-z]+(\d*)\[([\d,]*)]", result) for result in COLLECTIVE.findall(text))
    return [
        sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in found
        )
        for found in arrays
    ]


def in_loops(program: Any) -> Traffic:
    """The collectives within the program's loops, once each and over all branches.

    For a fit that bounds a round, apart from a cache's gathering the block's rows once more.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*\{\n((?:.+\n)*?)}", program.as_text(), re.M))
    waiting, inside = re.findall(r"body=(%[\w.-]+)", program.as_text()), set()
    while waiting:
        if (name := waiting.pop()) not in inside:
            inside.add(name)
            waiting += re.findall(r"%[\w.-]+", " ".join(CALLED.findall(bodies[name])))
    found = [size for name in inside for size in sizes(bodies[name])]
    return Traffic(len(found), sum(found))
