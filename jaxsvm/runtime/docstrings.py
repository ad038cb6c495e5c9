"""Entries that several docstrings share, which are written once and filled in on import.

A line of a docstring that holds only names such as `$tol $cache_size` stands for those entries.
Indented lines after it continue the description of the last entry. An entry may name others.
"""

import inspect
import re
import textwrap
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_NAMES = re.compile(r"^( *)(\$\w+(?: \$\w+)*)$", re.MULTILINE)


def entries_of(docstring: str | None) -> dict[str, str]:
    """Read the paragraphs after the first two as entries. Under `python -OO` there are none."""
    paragraphs = (docstring or "").split("\n\n")[2:]
    return {entry.split()[0]: entry.split(" =\n", 1)[-1] for entry in paragraphs}


def fill_docstrings(entries: Mapping[str, str], documented: T) -> T:
    """Fill `entries` into the docstring of a function, or of a class and its methods."""

    def entry(name: str) -> str:
        return _NAMES.sub(expanded, textwrap.dedent(entries[name]).strip())

    def expanded(line: re.Match[str]) -> str:
        texts = (entry(name[1:]) if name[1:] in entries else name for name in line[2].split())
        return textwrap.indent("\n".join(texts), line[1])

    members = vars(documented).values() if isinstance(documented, type) else ()
    # A decorator such as `available_if` reads the docstring of the function that it wraps.
    parts: list[Any] = [documented, *members, *map(inspect.unwrap, members)]
    for part in parts:
        if part is documented or inspect.isfunction(part):
            part.__doc__ = part.__doc__ and _NAMES.sub(expanded, part.__doc__)
    return documented
