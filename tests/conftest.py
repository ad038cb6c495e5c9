import gc
import os
import time
from functools import wraps
from pathlib import Path

import jax
import pytest

MAPPINGS = Path("/proc/self/maps")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile as for users, which is slow")


def pytest_configure(config):
    """Most of a test is compiling, and its small programs gain nothing from LLVM's passes."""
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    # The workers inherit these, and fill the cores without threads of their own.
    flags.append("--xla_cpu_parallel_codegen_split_count=1")
    os.environ.update(OMP_NUM_THREADS="1", JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0")
    jax.config.update("jax_num_cpu_devices", 4)
    gc.set_threshold(50_000)
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    if not config.getoption("optimized"):
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    from jaxsvm.runtime import workers  # Not earlier, since BLAS reads its limit when it is loaded.

    # That limit would also keep the library's own threads from being tested.
    workers.thread_limit = wraps(workers.thread_limit)(lambda: 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The docstrings' examples are slow, and so are the later cases of `slow_after_first`."""
    seen = set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        later = test in seen and item.get_closest_marker("slow_after_first")
        if later or isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.slow)
        seen.add(test)


@pytest.fixture
def x64():
    from jaxsvm.runtime.settings import enable_x64  # It must follow `pytest_configure`.

    with enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def release_compiled_programs():
    """Keep the process under Linux's 65,530 memory mappings, past which XLA crashes.

    Each compiled program holds mappings for as long as JAX caches it. A brief test added few.
    """
    began = time.monotonic()
    yield
    counted = time.monotonic() - began > 0.2 and MAPPINGS.exists()
    if counted and MAPPINGS.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def mesh():
    """Four CPU devices, of which one is the default even on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        explicit = (jax.sharding.AxisType.Explicit,)  # This is not the default in JAX 0.7.
        yield jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"), axis_types=explicit)
