"""The public names and their signatures, one to a line.

After adding to them: python tests/public_api.py > tests/public_api.txt
"""

import dataclasses
import inspect

import jaxsvm


def signature(function):
    """Without annotations, which callers do not depend on."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return text.replace(repr(dataclasses.MISSING), "MISSING")


def members(kind):
    """What the package itself adds to a class, and not what scikit-learn does."""
    own = (base for base in kind.__mro__ if base.__module__.startswith("jaxsvm."))
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    # An estimator's parameters are in its signature. Only `mesh` has a default in a base class too.
    parameters = inspect.signature(kind).parameters.keys() - {"mesh"}
    return sorted(names - parameters if hasattr(kind, "get_params") else names)


def lines(module=jaxsvm):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from lines(value)
        elif value is jaxsvm.Status:
            yield from (f"{path}.{status.name} = {status.value}" for status in value)
        else:
            yield path + signature(value)
            for member in members(value) if inspect.isclass(value) else ():
                found = getattr(value, member)
                if not (member.startswith("set_") and member.endswith("_request")):
                    yield f"{path}.{member}{signature(found) if callable(found) else ''}"


if __name__ == "__main__":
    print(*lines(), sep="\n")
