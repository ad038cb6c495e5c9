"""How the package compiles: through `bounded_jit`, whose programs cannot pile up.

JAX keeps each compiled program for as long as its function exists. A program holds up to a few
thousand memory mappings, and a Linux process crashes when it has more than `vm.max_map_count`,
which is 65,530 by default. So the package releases all of its own programs once there are too
many, and compiles again those that are still in use. It never touches a program of the caller's.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsvm.runtime.arrays import Values
from jaxsvm.runtime.forks import refuse_if_forked
from jaxsvm.runtime.hardware import default_device
from jaxsvm.runtime.settings import own_settings

P = ParamSpec("P")
T = TypeVar("T")

_COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # A GPU takes its products from cuBLAS. Trying out other kernels would take longer than a fit.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
_CHECK_INTERVAL = 8  # The number of traces between two counts of the mappings.


@dataclass
class Programs:
    """The package's jitted functions, and the limits on what they may keep."""

    most_traces: int = 2048  # This also bounds the memory on systems that do not limit mappings.
    most_mappings: int = 65_530
    traces: int = 0  # Since the last release.
    others_mappings: int = 0  # The mappings left by the last release, which belong to other code.
    functions: WeakSet[Any] = field(default_factory=WeakSet)

    def count_trace(self) -> None:
        """Release the programs once half of the mappings that were free have been used."""
        self.traces += 1
        if self.traces % _CHECK_INTERVAL:
            return
        halfway = (self.others_mappings + self.most_mappings) / 2
        if self.traces >= self.most_traces or count_mappings() > halfway:
            self.release()

    def release(self) -> None:
        """Drop every program of the package, with the programs for its derivatives."""
        for function in list(self.functions):
            function.clear_cache()
        gc.collect()
        self.traces, self.others_mappings = 0, count_mappings()


PROGRAMS = Programs()


def bounded_jit(function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """Return `jax.jit(function, **options)`, with its programs counted among the package's."""

    @wraps(function)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        PROGRAMS.count_trace()
        return function(*args, **kwargs)

    jitted = jax.jit(traced, **options)
    PROGRAMS.functions.add(jitted)

    @wraps(function)
    def called(*args: P.args, **kwargs: P.kwargs) -> T:
        refuse_if_forked()
        return jitted(*args, **kwargs)

    return called


def program(
    function: Callable[P, T],
    device: Callable[[], jax.Device] = default_device,
    options: dict[str, Any] | None = None,
) -> Callable[P, T]:
    """Compile a function that an estimator calls on NumPy arrays, with these options for XLA.

    It runs at once and under `own_settings`, even if the caller is tracing or has disabled `jit`.
    """
    compiled = bounded_jit(function, compiler_options=_COMPILER_OPTIONS | (options or {}))

    @wraps(function)
    def called(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            own_settings(),
            jax.default_device(device()),
            jax.disable_jit(False),
            jax.core.eval_context(),
        ):
            return compiled(*args, **kwargs)

    return called


def count_mappings() -> int:
    """Count this process's memory mappings, or return 0 on a system that does not list them."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


def native_loop(going: Callable[[T], Values], step: Callable[[T], T], state: T) -> T:
    """Run `lax.while_loop` as one native CPU function, since launching each operation is slow.

    The loop is marked as a small call, which XLA does by itself from JAX 0.12 on. XLA aborts on a
    marked loop that sorts, is under `vmap`, or closes over an array that it does not use.
    """
    if jax.__version_info__ >= (0, 12):
        return lax.while_loop(going, step, state)
    loop = jax.make_jaxpr(partial(lax.while_loop, going, step))(state)
    leaves, structure = jax.tree.flatten(state)
    # XLA would copy a constant argument into the loop, and so leave that argument without a use.
    closed_over, leaves = lax.optimization_barrier((loop.consts, leaves))
    last = jax.jit(partial(jax.core.eval_jaxpr, loop.jaxpr))(closed_over, *leaves)
    marked = set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(structure, marked)
