"""The losses of the primal objective ½‖w‖² + C Σ weight · loss, for NumPy and JAX arrays alike."""

from typing import Any, NamedTuple


class Loss(NamedTuple):
    """A row's violation, or its square. Classes have targets of ±1."""

    regression: bool
    squared: bool

    def __call__(self, scores: Any, targets: Any, epsilon: Any) -> Any:
        excess = abs(targets - scores) - epsilon if self.regression else 1 - targets * scores
        violation = excess.clip(min=0)
        return violation**2 if self.squared else violation


LOSSES = {
    "hinge": Loss(regression=False, squared=False),
    "squared_hinge": Loss(regression=False, squared=True),
    "epsilon_insensitive": Loss(regression=True, squared=False),
    "squared_epsilon_insensitive": Loss(regression=True, squared=True),
}


def loss_named(name: str, *, regression: bool | None = None) -> Loss:
    names = [key for key, loss in LOSSES.items() if regression in (None, loss.regression)]
    if name not in names:
        raise ValueError(f"loss must be one of {names}, got {name!r}.")
    return LOSSES[name]
