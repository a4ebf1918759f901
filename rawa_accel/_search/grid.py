"""The grid of parameters: its axes, their defaults, and which of its points are adjacent."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rawa_accel._backends import to_numpy
from rawa_accel._core.config import SEARCHED_PARAMETERS
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.kernel import FORMULAS, compute_robust_variance, get_scale_gamma
from rawa_accel._search.propagation import Walks
from rawa_accel._utils.arrays import HostArray

LAZINESS = (0.5, 0.8, 0.95)
STEPS = (0, 1, 2, 4)
REGULARIZATION = (0.03, 0.1, 0.3, 1.0)
# Outside the core of the grid: more λ, and more γ as fractions of a kernel's smallest core γ.
_OUTER_REGULARIZATION = (1e-4, 1e-3, 0.01, 3.0)
_OUTER_GAMMA_FRACTIONS = (1 / 16, 1 / 4)
# Where the local search starts on the default axes. γ is in multiples of "scale".
_INITIAL_GAMMAS = {"rbf": (0.125, 1, 8), "exponential": (1,)}
_INITIAL_REGULARIZATION = (0.03, 0.3)
# Along γ, along λ, and down both: a wider kernel needs a smaller λ to fit as closely.
_NEIGHBOR_OFFSETS = (1, 0), (-1, 0), (0, 1), (0, -1), (-1, -1)

Axes = dict[str, list[Any]]
"""The values of each parameter that the caller gave."""


class KernelChoice(NamedTuple):
    """One entry of the grid's kernel axis."""

    name: str
    gamma: float | str
    inverse_width: float = 0.0
    is_initial: bool = True
    is_core: bool = True


@dataclass(frozen=True)
class Grid:
    """Every combination of its axes. A *pair* is a kernel with a λ; a *point* adds a walk.

    Attributes
    ----------
    kernels, laziness, regularization, steps : lists
    is_initial : boolean array of shape (n_kernels, n_regularizations)
        The pairs that are always scored. They include every value that the caller gave.
    is_core : boolean array of shape (n_kernels, n_regularizations)
        The pairs that win a tie. The others are slower to fit, so they must score better.
    is_explicit : bool
        Whether the caller chose every number, so that the search is exhaustive.
    has_default_steps : bool
    """

    kernels: list[KernelChoice]
    laziness: list[float]
    regularization: list[float]
    steps: list[int]
    is_initial: HostArray
    is_core: HostArray
    is_explicit: bool
    has_default_steps: bool

    @property
    def walks(self) -> Walks:
        """Every combination of `laziness` and `steps`."""
        laziness, steps = np.meshgrid(self.laziness, self.steps, indexing="ij")
        return Walks(laziness.ravel(), steps.ravel())

    @property
    def inverse_widths(self) -> HostArray:
        return np.array([kernel.inverse_width for kernel in self.kernels])

    def find_neighbors(self, kernel_index: int, regularization_index: int) -> HostArray:
        """Return a mask of the pairs adjacent to one, among the kernels of the same name."""
        name = self.kernels[kernel_index].name
        rows = [i for i in np.argsort(self.inverse_widths).tolist() if self.kernels[i].name == name]
        columns = np.argsort(self.regularization).tolist()
        position = rows.index(kernel_index), columns.index(regularization_index)
        is_neighbor = np.zeros_like(self.is_initial)
        for i, j in np.add(_NEIGHBOR_OFFSETS, position):
            if 0 <= i < len(rows) and 0 <= j < len(columns):
                is_neighbor[rows[i], columns[j]] = True
        return is_neighbor

    def get_parameters(self, kernel: int, regularization: int, walk: int) -> dict[str, Any]:
        """Return the parameters of the point with these indices."""
        laziness, steps = divmod(walk, len(self.steps))
        return {
            "gamma": self.kernels[kernel].gamma,
            "kernel": self.kernels[kernel].name,
            "laziness": self.laziness[laziness],
            "regularization": self.regularization[regularization],
            "steps": self.steps[steps],
        }


def to_list(values: Any) -> list[Any]:
    """Return a scalar, a string, an array or an iterable as a list."""
    values = to_numpy(values)
    if isinstance(values, np.ndarray):
        return np.atleast_1d(values).tolist()
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return [values] if is_scalar else list(values)


def check_axes(parameters: dict[str, Any]) -> Axes:
    """Return the validated values of each axis in `parameters` that is not None."""
    axes = {
        name: [check(name, value) for value in to_list(parameters[name])]
        for name, check in SEARCHED_PARAMETERS.items()
        if parameters[name] is not None
    }
    for name, values in axes.items():
        if not values:
            raise ValueError(f"{name} is empty. Give at least one value, or None for the default.")
    kernels = set(axes.get("kernel", ()))
    if "precomputed" in kernels and len(kernels) > 1:
        raise ValueError("kernel='precomputed' cannot be searched together with other kernels.")
    return axes


def make_grid(axes: Axes, data: TrainingSet, row_order: HostArray) -> Grid:
    """Fill the axes that were not given with values on the scale of `data`.

    Rows are summed in `row_order`, so that their order in `data` does not change the last digits.
    """
    indices = row_order[data.targets.weights[row_order] > 0]
    targets = data.targets.take(indices)
    if data.n_features:
        rows = data.rows[indices]
        kernels = _list_kernels(axes, compute_robust_variance(rows, targets.weights))
        mean_diagonal = targets.merge_duplicates(rows)[1].weights.mean()
    else:
        gammas = axes.get("gamma", ["scale"])
        kernels = [KernelChoice(name, gamma) for gamma in gammas for name in axes["kernel"]]
        mean_diagonal = np.mean(targets.weights * np.abs(data.rows.diagonal()[indices]))
    # λ competes with the weighted diagonal of K. A power of ten keeps its values readable.
    unit = 10.0 ** round(math.log10(mean_diagonal or 1))
    regularization, initial, core = (
        axes.get("regularization", [unit * value for value in sorted(defaults)])
        for defaults in (
            REGULARIZATION + _OUTER_REGULARIZATION,
            _INITIAL_REGULARIZATION,
            REGULARIZATION,
        )
    )
    has_gamma = "gamma" in axes or not data.n_features
    return Grid(
        kernels=kernels,
        laziness=axes.get("laziness", list(LAZINESS)),
        regularization=regularization,
        steps=axes.get("steps", list(STEPS)),
        is_initial=np.outer([k.is_initial for k in kernels], np.isin(regularization, initial)),
        is_core=np.outer([k.is_core for k in kernels], np.isin(regularization, core)),
        is_explicit=has_gamma and {"laziness", "steps", "regularization"} <= set(axes),
        has_default_steps="steps" not in axes,
    )


def _list_kernels(axes: Axes, variance: float) -> list[KernelChoice]:
    """Return the kernel axis, for rows whose total variance is `variance`."""

    def make_choice(name: str, gamma: float | str, *flags: bool) -> KernelChoice:
        value = get_scale_gamma(name, variance) if isinstance(gamma, str) else gamma
        return KernelChoice(name, gamma, value ** (1 / FORMULAS[name].power), *flags)

    names = axes.get("kernel", list(FORMULAS))
    if "gamma" in axes:
        return [make_choice(name, gamma) for gamma in axes["gamma"] for name in names]
    kernels = []
    for name in names:
        core = FORMULAS[name].searched_gammas
        for factor in (*(min(core) * fraction for fraction in _OUTER_GAMMA_FRACTIONS), *core):
            gamma = factor * get_scale_gamma(name, variance)
            is_initial = factor in _INITIAL_GAMMAS[name]
            kernels.append(make_choice(name, gamma, is_initial, factor in core))
    return kernels
