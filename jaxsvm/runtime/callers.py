"""Warnings that point at the user's own line."""

import inspect
import itertools
import traceback
import warnings


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into the package, past the frames of its decorators."""
    frames = itertools.takewhile(
        lambda entry: entry[0].f_globals.get("__name__", "").startswith(("jaxsvm.", "contextlib")),
        traceback.walk_stack(inspect.currentframe()),
    )
    warnings.warn(message, category, stacklevel=len(list(frames)) + 1)
