"""Labels and weights: how single-label and multi-label targets become the matrix Y."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rawa_accel._core.duplicates import merge_duplicate_rows
from rawa_accel._utils.arrays import HostArray


@dataclass(frozen=True)
class Head:
    """The single-label output head. A class index is a position in the sorted `classes`.

    In every method, `class_indices`, `weights` and `repeats` have the shape (n_rows,).
    """

    classes: HostArray

    def encode(self, class_indices: HostArray) -> HostArray:
        """Return the rows of Y, of shape (n_rows, n_classes)."""
        return (class_indices[:, None] == np.arange(len(self.classes))).astype(np.float64)

    def decode(self, class_indices: HostArray) -> HostArray:
        """Return the labels, in the form that `predict` gives."""
        return self.classes[class_indices]

    def sum_class_weights(self, class_indices: HostArray, weights: HostArray) -> HostArray:
        """Return the total weight of each class."""
        return np.bincount(class_indices, weights, len(self.classes))

    def get_strata(self, class_indices: HostArray, repeats: HostArray) -> HostArray:
        """Return each row's stratum, for samples and splits."""
        return class_indices

    def get_row_factors(self, class_indices: HostArray, factors: HostArray) -> HostArray:
        """Return each row's weight multiplier, given `factors` of shape (n_classes,)."""
        return factors[class_indices]

    def balance_weights(self, class_indices: HostArray, repeats: HostArray) -> HostArray:
        """Return weights in inverse proportion to the class sizes, with the total of `repeats`."""
        totals = np.bincount(class_indices, repeats)
        fractions = repeats / np.where(totals > 0, totals, 1)[class_indices]
        return fractions * (totals.sum() / np.count_nonzero(totals))


@dataclass(frozen=True)
class MultiLabelHead(Head):
    """The multi-label output head. A class index is the position of a label set in `sets`.

    `classes` holds the names of the columns of Y, or else their positions.
    """

    dtype: np.dtype
    """The type of the indicator matrix that `predict` returns."""
    sets: HostArray = field(default_factory=lambda: np.empty((0, 0), bool))
    """The distinct rows of Y, as booleans. Only a fit needs them."""

    @classmethod
    def from_indicators(cls, matrix: HostArray, classes: HostArray) -> tuple[Self, HostArray]:
        """Return the head for a `matrix` of 0 and 1, and the class indices of its rows."""
        sets, class_indices = find_label_sets(matrix != 0)
        return cls(classes, matrix.dtype, sets), class_indices

    def encode(self, class_indices: HostArray) -> HostArray:
        return self.sets[class_indices].astype(np.float64)

    def decode(self, class_indices: HostArray) -> HostArray:
        return self.sets[class_indices].astype(self.dtype)

    def sum_class_weights(self, class_indices: HostArray, weights: HostArray) -> HostArray:
        return self._sum_set_weights(class_indices, weights) @ self.sets

    def get_strata(self, class_indices: HostArray, repeats: HostArray) -> HostArray:
        """Return each row's rarest label. Most label sets are too rare to fill the folds."""
        members = self._members
        order = np.argsort(self._sum_set_weights(class_indices, repeats) @ members, kind="stable")
        return order[members[:, order].argmax(axis=1)][class_indices]

    def get_row_factors(self, class_indices: HostArray, factors: HostArray) -> HostArray:
        """Return the mean of the factors of each row's labels, or 1 if it has no label."""
        return self._average_factors(np.r_[factors, 1])[class_indices]

    def balance_weights(self, class_indices: HostArray, repeats: HostArray) -> HostArray:
        totals = self._sum_set_weights(class_indices, repeats) @ self._members
        factors = self._average_factors(1 / np.where(totals > 0, totals, 1))
        weights = repeats * factors[class_indices]
        return weights * (repeats.sum() / weights.sum())

    @property
    def _members(self) -> HostArray:
        """`sets`, with a last column for having no label."""
        return np.c_[self.sets, ~self.sets.any(axis=1)]

    def _sum_set_weights(self, class_indices: HostArray, weights: HostArray) -> HostArray:
        return np.bincount(class_indices, weights, len(self.sets))

    def _average_factors(self, factors: HostArray) -> HostArray:
        members = self._members
        return members @ factors / members.sum(axis=1)


def find_label_sets(flags: HostArray) -> tuple[HostArray, HostArray]:
    """Return the distinct rows of a boolean matrix, and each row's index among them."""
    packed = np.ascontiguousarray(np.packbits(flags, axis=1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, class_indices = np.unique(keys, return_index=True, return_inverse=True)
    return flags[first], class_indices


@dataclass(frozen=True)
class Targets:
    """The labels and weights of some rows. Each array has the shape (n_rows,)."""

    head: Head
    class_indices: HostArray
    """Each row's label, or set of labels, as the head numbers them."""
    weights: HostArray
    repeats: HostArray
    """How many samples each row stands for: its weight, without that of its class."""
    groups: HostArray | None = None
    """Rows with one number stay on one side of a split."""
    emphasis: HostArray | None = None
    """The multiplier of each row of Y, under `reweight=True`."""

    def __len__(self) -> int:
        return len(self.class_indices)

    @property
    def n_classes(self) -> int:
        """The number of columns of Y."""
        return len(self.head.classes)

    @property
    def strata(self) -> HostArray:
        """What samples and splits are stratified by: for single labels, the class indices."""
        return self.head.get_strata(self.class_indices, self.repeats)

    @property
    def absent_classes(self) -> tuple[int, ...]:
        """The columns of Y that have no weight."""
        totals = self.head.sum_class_weights(self.class_indices, self.weights)
        return tuple(np.flatnonzero(totals == 0).tolist())

    def encode_labels(self) -> HostArray:
        """Return Y, of shape (n_rows, n_classes)."""
        matrix = self.head.encode(self.class_indices)
        return matrix if self.emphasis is None else matrix * self.emphasis[:, None]

    def take(self, index: HostArray | slice) -> Self:
        """Return the targets of the rows at `index`."""
        arrays: dict[str, Any] = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **{name: each[index] for name, each in arrays.items()})

    def merge_duplicates(self, rows: HostArray) -> tuple[HostArray, Self]:
        """Return the index of each distinct (row, label) pair with weight, and their targets."""
        index, pairs = merge_duplicate_rows(rows, self.class_indices, self.weights)
        kept, merged = self.take(np.flatnonzero(self.weights)), self.take(index)
        if kept.groups is not None and merged.groups is not None:
            # Copies may be in several groups. The first copy's would depend on the row order.
            np.minimum.at(merged.groups, pairs, kept.groups)
        weights, repeats = np.bincount(pairs, kept.weights), np.bincount(pairs, kept.repeats)
        return index, replace(merged, weights=weights, repeats=repeats)

    def balance_weights(self) -> Self:
        """Return targets whose classes have equal total weights, with the same grand total."""
        return replace(self, weights=self.head.balance_weights(self.class_indices, self.repeats))
