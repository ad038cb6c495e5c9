"""Dataclasses as pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type)


def pytree(cls: Class) -> Class:
    """Register a dataclass, whose fields are leaves unless their metadata marks them static.

    With JAX's own `register_dataclass`, two classes with the same fields have equal structures, and
    `jit` then sometimes runs the program of one for the other. Here the class is in the structure.
    """
    fields = [field for field in dataclasses.fields(cls) if field.init]
    static = [field.name for field in fields if field.metadata.get("static")]
    data = [field.name for field in fields if field.name not in static]

    def flatten(node: object) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in data], (cls, *(getattr(node, n) for n in static))

    def with_keys(node: object) -> tuple[list[Any], tuple[Any, ...]]:
        leaves, rest = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, data), leaves, strict=True)), rest

    def unflatten(rest: tuple[Any, ...], leaves: Iterable[Any]) -> object:
        return cls(**dict(zip(static + data, (*rest[1:], *leaves), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls
