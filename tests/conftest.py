import gc

import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Keep the process under Linux's 65,530 memory mappings, past which XLA crashes.

    Each compiled program holds mappings for as long as JAX caches it.
    """
    yield
    jax.clear_caches()
    gc.collect()
