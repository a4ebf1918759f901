"""The model's parameters, and the values that each may take."""

from dataclasses import dataclass
from typing import Any

from rawa_accel._core.kernel import FORMULAS
from rawa_accel._utils.checks import (
    Check,
    allow_none,
    bind_arguments,
    check_choice,
    check_flag,
    check_gamma,
    check_integer,
    check_real,
)

SEARCHED_PARAMETERS: dict[str, Check] = {
    "gamma": lambda _, value: check_gamma(value),
    "laziness": bind_arguments(check_real, 0, 1),
    "steps": bind_arguments(check_integer, 0),
    "regularization": bind_arguments(check_real, 0),
    "kernel": bind_arguments(check_choice, *FORMULAS, "precomputed"),
}
"""The parameters that a search can vary."""
FIXED_PARAMETERS: dict[str, Check] = {
    "reweight": check_flag,
    "precision": bind_arguments(check_choice, "auto", "float64"),
}
"""Those that a search holds fixed."""
PARAMETERS: dict[str, Check] = {
    **SEARCHED_PARAMETERS,
    **FIXED_PARAMETERS,
    "solver": bind_arguments(check_choice, "auto", "cholesky", "eigh", "cg"),
    "n_landmarks": allow_none(bind_arguments(check_integer, 1)),
}


def check_parameters(estimator: object, checks: dict[str, Check]) -> dict[str, Any]:
    return {name: check(name, getattr(estimator, name)) for name, check in checks.items()}


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """What a fit is asked to do: the estimator's parameters of the same names, checked."""

    kernel: str = "rbf"
    gamma: float | str = "scale"
    laziness: float
    steps: int
    regularization: float
    reweight: bool = False
    precision: str = "auto"
    solver: str = "auto"
    n_landmarks: int | None = None
    seed: int = 0
    verbose: bool = False
    is_approximate: bool = False
    """Whether the scores only calibrate another model, and so need not meet the tolerance."""

    @property
    def propagates(self) -> bool:
        """Whether the random walk changes the labels."""
        return self.steps > 0 and self.laziness < 1

    @property
    def product_count(self) -> int:
        """The number of products by K in the walk, including the one for the degrees."""
        return self.steps + 1 if self.propagates else 0

    @property
    def expected_moves(self) -> float:
        """The expected number of steps in which a label moves."""
        return self.steps * (1 - self.laziness)
