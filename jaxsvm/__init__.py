"""Support vector machines in JAX that can be compiled, vmapped and differentiated."""

import ast as _ast
from importlib import import_module as _import_module
from pkgutil import get_data as _get_data

from jaxsvm import runtime as runtime  # It notes the process, to tell a later fork from it.
from jaxsvm.io import legacy as _legacy

_legacy.register_aliases()

# The public names are listed once, in the stub. Each is imported when it is first used, so that a
# script loads only what it needs.
_MODULES = {
    alias.name: statement.module
    for statement in _ast.parse(_get_data(__name__, "__init__.pyi")).body
    for alias in statement.names
}
__all__ = sorted(_MODULES, key=lambda name: (not name.isupper(), name))


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")
    if _MODULES[name] == __name__:
        return _import_module(f"{__name__}.{name}")
    return globals().setdefault(name, getattr(_import_module(_MODULES[name]), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
