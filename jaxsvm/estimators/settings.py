"""The JAX settings under which an estimator computes, whatever its caller has set."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import jax


@contextmanager
def own_settings() -> Iterator[None]:
    """Float64, and no mesh from `jax.set_mesh`, since an estimator places its arrays itself."""
    # `set_mesh` cannot be called while JAX traces, so it is called only where there is need.
    unset = jax.sharding.get_abstract_mesh().empty
    with jax.enable_x64(True), nullcontext() if unset else jax.set_mesh(None):
        yield
