"""Bracketed text as a list of nodes, in which children are adjacent and precede their parent."""

import re
from dataclasses import dataclass, field
from hashlib import blake2b
from struct import unpack
from typing import NamedTuple

import numpy as np

MOST_NODES = 4096

_TOKEN = re.compile(r"\(\s*(?P<label>[^\s()]*)|(?P<close>\))|(?P<word>[^\s()]+)")


class Node(NamedTuple):
    """A leaf is all zeros."""

    high: int = 0  # with `low`, the key of its production: its label and its children's
    low: int = 0
    first: int = 0  # child
    arity: int = 0


@dataclass
class _Open:
    position: int
    labels: list[str]  # its own, and then its children's
    children: list[Node] = field(default_factory=list)


def parsed(text: str, row: int) -> np.ndarray:
    """The fields of all nodes, in one vector. Blank text is a tree without nodes."""
    nodes: list[Node] = []
    stack, seen = [_Open(0, [])], 0
    for token in _TOKEN.finditer(text):
        position, seen = token.start(), seen + (token.lastgroup != "close")
        if seen > MOST_NODES:
            raise ValueError(
                f"The tree in row {row} is past the limit of {MOST_NODES:,} nodes, which also "
                "limits its depth."
            )
        if len(stack) == 1 and (token.lastgroup != "label" or stack[0].children):
            fault = "an unbalanced ')'" if token["close"] else "text outside its brackets"
            raise ValueError(f"The tree in row {row} has {fault} at position {position}.")
        if token.lastgroup == "label":
            stack.append(_Open(position, [token["label"]]))
            continue
        closed = stack.pop() if token["close"] else _Open(position, [token["word"]])
        stack[-1].labels.append(closed.labels[0])
        stack[-1].children.append(_node(closed, len(nodes)))
        nodes += closed.children
    if len(stack) > 1:
        raise ValueError(
            f"The tree in row {row} has an unbalanced '(' at position {stack[-1].position}."
        )
    return np.array(nodes + stack[0].children, np.int32).ravel()


def _node(closed: _Open, first: int) -> Node:
    if not closed.children:
        return Node()
    production = " ".join(closed.labels).encode("utf-8", "surrogatepass")
    high, low = unpack("<2i", blake2b(production, digest_size=8).digest())
    return Node(high, low, first, len(closed.children))
