"""Every lazy walk from one plain walk: Lᵗ = Σₖ Binomial(k; t, 1−α)·Pᵏ."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import binom

from rawa_accel._backends.base import Backend
from rawa_accel._backends.generic import get_log_flush_threshold
from rawa_accel._core.propagation import build_transition
from rawa_accel._utils.arrays import Array, HostArray, make_slices

_MIN_STORED_POWERS = 32
# A walk has converged once a step changes it by at most this many rounding errors.
_CONVERGENCE_EPSILONS = 8
_STEPS_PER_CHECK = 6  # Each check synchronises with the device.
_BLOCK_ELEMENTS = 2**17


class Walks(NamedTuple):
    """The laziness α and the step count t of some lazy walks, each of shape (n_walks,)."""

    laziness: HostArray
    steps: HostArray

    def take(self, index: HostArray) -> "Walks":
        return Walks(self.laziness[index], self.steps[index])

    @property
    def is_moving(self) -> HostArray:
        return (self.steps > 0) & (self.laziness < 1)

    @property
    def max_power(self) -> int:
        """The highest power of P that counts. By Hoeffding's bound, the rest weigh under e⁻⁴⁰."""
        bounds = np.ceil(self.steps * (1 - self.laziness) + np.sqrt(20 * self.steps))
        return int(np.max(np.minimum(self.steps, bounds) * self.is_moving))

    @property
    def max_terms(self) -> int:
        """The most terms that `propagate_all` stores at a time."""
        return min(self.max_power + 1, max(len(self.steps), _MIN_STORED_POWERS))

    def compute_coefficients(self, first: int, count: int, adds_tail: bool) -> HostArray:
        """Return each walk's coefficients of `count` powers of P, from the power `first`.

        If `adds_tail`, the last column also holds those of all higher powers.
        """
        steps, move_probability = self.steps[:, None], 1 - self.laziness[:, None]
        coefficients = binom.pmf(np.arange(first, first + count), steps, move_probability)
        if adds_tail:
            coefficients[:, -1:] += binom.sf(first + count - 1, steps, move_probability)
        return coefficients


@dataclass(frozen=True)
class WalkScores:
    """The scores of one fold's test rows under every walk.

    Under walk w they are F = Σₖ coefficients[w, k]·terms[k]·exp(log_scales).

    Attributes
    ----------
    terms : array of shape (n_terms, n_rows, n_classes)
    coefficients : array of shape (n_walks, n_terms)
    log_scales : array of shape (n_rows,)
    has_walk : bool
        False if a precomputed kernel defines no walk, so that every score is that of t = 0.
    """

    terms: HostArray
    coefficients: HostArray
    log_scales: HostArray
    has_walk: bool = True

    @classmethod
    def from_columns(
        cls,
        columns: HostArray,
        coefficients: HostArray,
        log_scales: HostArray,
        has_walk: bool = True,
    ) -> Self:
        """Build the scores from `columns` of shape (n_rows, n_terms·n_classes)."""
        terms = columns.reshape(len(columns), coefficients.shape[1], -1).transpose(1, 0, 2)
        return cls(np.ascontiguousarray(terms, np.float64), coefficients, log_scales, has_walk)

    def predict_classes(self, classes: HostArray) -> HostArray:
        """Return the best of the class indices `classes`, in the shape (n_walks, n_rows)."""
        blocks = self._iterate_unscaled(classes)
        return classes[np.concatenate([block.argmax(axis=2) for block in blocks])]

    def iterate_scores(self, classes: HostArray) -> Iterator[HostArray]:
        """Yield each walk's F, of shape (n_rows, len(classes))."""
        scales = np.exp(self.log_scales)[:, None]
        for block in self._iterate_unscaled(classes):
            yield from block * scales

    def sum_squared_errors(self, labels: HostArray, weights: HostArray) -> HostArray:
        """Return Σᵢ weights[i]·‖F[i] − labels[i]‖² for each walk, from the terms' Gram matrix."""
        roots = np.sqrt(weights)[:, None]
        terms = self.terms * (roots * np.exp(self.log_scales)[:, None])
        terms, targets = terms.reshape(len(terms), -1), (roots * labels).ravel()
        linear = self.coefficients @ (terms @ terms.T) - 2 * (terms @ targets)
        return np.vecdot(linear, self.coefficients) + targets @ targets

    def _iterate_unscaled(self, classes: HostArray) -> Iterator[HostArray]:
        terms = self.terms if len(classes) == self.terms.shape[2] else self.terms[:, :, classes]
        flat = terms.reshape(len(terms), -1)
        for walks in make_slices(len(self.coefficients), max(1, _BLOCK_ELEMENTS // flat.shape[1])):
            yield (self.coefficients[walks] @ flat).reshape(-1, *terms.shape[1:])


def propagate_all(
    backend: Backend,
    build_matrix: Callable[[], Array],
    weights: HostArray,
    labels: HostArray,
    walks: Walks,
) -> tuple[Array, HostArray]:
    """Propagate the labels of several folds at once, for all `walks`.

    Parameters
    ----------
    backend : Backend
    build_matrix : callable
        Returns K, in the dtype to multiply in. It is not called if no walk moves.
    weights : array of shape (n_rows, n_folds)
        0 for a row that a fold does not train on. Such a row's terms are meaningless.
    labels : array of shape (n_rows, n_folds, n_columns)
    walks : Walks

    Returns
    -------
    terms : array of shape (n_rows, n_folds, n_terms, n_columns)
    coefficients : array of shape (n_walks, n_terms)
    """
    xp, max_terms = backend.xp, walks.max_terms
    powers: list[Array] = []
    first, partial_sums = 0, 0.0
    for power in _iterate_powers(backend, build_matrix, weights, labels, walks.max_power):
        if len(powers) == max_terms:  # A long walk is summed in parts, which bounds the memory.
            coefficients = walks.compute_coefficients(first, max_terms, adds_tail=False)
            partial_sums += backend.asarray(coefficients) @ xp.stack(powers, axis=2)
            first += max_terms
            powers.clear()
        powers.append(xp.reshape(power, labels.shape))
    terms = xp.stack(powers, axis=2)
    coefficients = walks.compute_coefficients(first, len(powers), adds_tail=True)
    if first == 0:
        return terms, coefficients
    return partial_sums + backend.asarray(coefficients) @ terms, np.eye(len(coefficients))


def _iterate_powers(
    backend: Backend,
    build_matrix: Callable[[], Array],
    weights: HostArray,
    labels: HostArray,
    max_power: int,
) -> Iterator[Array]:
    """Yield the labels after 0, 1, … `max_power` plain steps, or until they converge."""
    xp = backend.xp
    state = backend.asarray(labels.reshape(len(labels), -1))
    yield state
    if max_power == 0:
        return
    matrix = build_matrix()
    tolerance = _CONVERGENCE_EPSILONS * float(xp.finfo(matrix.dtype).eps)
    multiply = _build_multiplier(backend, matrix)
    step = build_transition(backend, multiply, backend.asarray(weights / weights.max()))
    for power in range(1, max_power + 1):
        previous, state = state, step(state)
        yield state
        if power % _STEPS_PER_CHECK == 0:
            change = backend.compile(_compute_relative_change)(state, previous, xp=xp)
            if float(change) <= tolerance:
                return


def _build_multiplier(backend: Backend, matrix: Array) -> Callable[[Array], Array]:
    """Return multiplication by K. With this many columns, whole rows beat a triangle of tiles."""
    xp, dtype = backend.xp, matrix.dtype
    bands = backend.split_rows(matrix, backend.get_tile_size(matrix.shape[0]))
    # Adding this avoids subnormal products, which are slow.
    offset = math.exp(get_log_flush_threshold(xp.finfo(dtype).bits))

    def multiply(values: Array) -> Array:
        values = xp.astype(values + offset, dtype, copy=False)
        products = list(backend.map(lambda band: band @ values, bands))
        return xp.astype(xp.concat(products), xp.float64, copy=False)

    return multiply


def _compute_relative_change(new: Array, old: Array, *, xp: Any) -> Array:
    return xp.max(xp.abs(new - old)) / xp.max(xp.abs(old))
