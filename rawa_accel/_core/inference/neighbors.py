"""The centres nearest to a row, and the distance beyond which a row is an outlier."""

import math

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.kernel import LARGEST_RADIUS, Kernel, compute_squared_norms
from rawa_accel._utils.arrays import HostArray, make_slices, round_up

_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 2**20, 64
_PADDING_KEY, _EXCLUDED_KEY = 1e300, 5e299
_MAX_COORDINATE = 1e20 * LARGEST_RADIUS
_SAMPLE_SIZE = 1000
_NEGLIGIBLE_LOG_KERNEL, _MAX_CONNECTED_FRACTION = math.log(1e-6), 0.05
_ISOLATION_BLOCK_ROWS = 256
# Rows within this fraction of the kernel's width, or of the data's spread, count as copies.
_COPY_DISTANCE = 0.25
# A row is held out with its two nearest rows, which may be replicates, and with up to
# `_MAX_COPIES` copies. More close rows than that are dense data.
_REPLICATES, _MAX_COPIES = 2, 12
_PERCENTILE, _MARGIN, _MIN_FACTOR = 99, 0.25, 1.05


class NeighborIndex:
    """An exact search for the `n_neighbors` nearest `centres`, on the host. Threads may share one.

    A matrix product gives a lower bound on every distance. The distances that are returned come
    from differences, so they suffer no cancellation, and a training row is at 0 from itself.
    """

    def __init__(self, host: Backend, kernel: Kernel, centres: HostArray, n_neighbors: int) -> None:
        self._host, self._kernel, self._centres = host, kernel, centres
        self._n_neighbors = n_neighbors
        # The nearest centres are in the buckets with the smallest minima, so few need sorting.
        self._n_buckets = max(n_neighbors + 1, math.isqrt(n_neighbors * len(centres)))
        points = kernel.center_and_scale(centres)
        self._shrinkage = 1 - 4 * (points.shape[1] + 4) * np.finfo(np.float64).eps
        # [q, 1] times a row of this, plus shrinkage·‖q‖², is at most ‖q − z‖² despite rounding.
        self._terms = np.zeros((round_up(len(points), self._n_buckets), points.shape[1] + 1))
        np.multiply(points, -2, out=self._terms[: len(points), :-1])
        self._terms[:, -1] = _PADDING_KEY
        self._terms[: len(points), -1] = self._shrinkage * compute_squared_norms(points)

    def query(
        self, rows: HostArray, groups: tuple[HostArray, HostArray] | None = None
    ) -> tuple[HostArray, HostArray]:
        """Return the indices of each row's nearest centres, nearest first, and their distances.

        Both have the shape (n_rows, n_neighbors). `groups` holds the group of each row and that of
        each centre. The centres in a row's own group are infinitely far from it.
        """

        def query_block(span: slice) -> tuple[HostArray, HostArray]:
            return self._query_block(rows[span], groups and groups[0][span, None] == groups[1])

        width = max(len(self._terms), self._n_neighbors * rows.shape[1])
        spans = make_slices(len(rows), max(_MIN_BLOCK_ROWS, _BLOCK_ELEMENTS // width))
        with self._host.solver_context():
            indices, distances = zip(*self._host.map(query_block, spans or [slice(0)]), strict=True)
        return np.concatenate(indices), np.concatenate(distances)

    @np.errstate(all="ignore")
    def _query_block(
        self, rows: HostArray, is_excluded: HostArray | None
    ) -> tuple[HostArray, HostArray]:
        points = np.clip(self._kernel.center_and_scale(rows), -_MAX_COORDINATE, _MAX_COORDINATE)
        keys = np.c_[points, np.ones(len(rows))] @ self._terms.T
        if is_excluded is not None:
            keys[:, : len(self._centres)][is_excluded] = _EXCLUDED_KEY
        candidates, next_keys = self._select_smallest(keys)
        indices, distances = self._rank_candidates(rows, keys, candidates)
        # A centre whose lower bound is within the last distance found may be nearer still.
        limits = (distances[:, -1] * self._kernel.scale) ** 2
        limits = np.minimum(
            limits - self._shrinkage * compute_squared_norms(points), _EXCLUDED_KEY / 2
        )
        for row in np.flatnonzero(next_keys <= limits):
            span = slice(row, row + 1)
            rivals = np.union1d(np.flatnonzero(keys[row] <= limits[row]), candidates[row])
            indices[span], distances[span] = self._rank_candidates(
                rows[span], keys[span], rivals[None]
            )
        return indices, distances

    def _select_smallest(self, keys: HostArray) -> tuple[HostArray, HostArray]:
        """Return the columns of each row's `n_neighbors` smallest `keys`, and its next key."""
        n_rows, count, n_buckets = len(keys), self._n_neighbors, self._n_buckets
        depth = keys.shape[1] // n_buckets
        minima = keys.reshape(n_rows, depth, n_buckets).min(axis=1)
        buckets = np.argpartition(minima, count)[:, : count + 1, None]
        columns = (buckets + n_buckets * np.arange(depth)).reshape(n_rows, (count + 1) * depth)
        row_index = np.arange(n_rows)[:, None]
        columns = columns[row_index, np.argpartition(keys[row_index, columns], count)]
        return columns[:, :count], keys[row_index[:, 0], columns[:, count]]

    def _rank_candidates(
        self, rows: HostArray, keys: HostArray, candidates: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return the nearest of each row's `candidates`, and their exact distances."""
        row_index = np.arange(len(rows))[:, None]
        differences = np.subtract(self._centres[candidates], rows[:, None], dtype=np.float64)
        distances = np.sqrt(np.einsum("ijk,ijk->ij", differences, differences))
        distances[keys[row_index, candidates] >= _EXCLUDED_KEY] = np.inf
        order = np.lexsort((candidates, distances))[:, : self._n_neighbors]
        return candidates[row_index, order], distances[row_index, order]


@np.errstate(all="ignore")
def are_rows_isolated(kernel: Kernel, centres: HostArray, rows: HostArray) -> bool:
    """Return whether nearly all `rows` have negligible kernel values at all other `centres`."""
    from scipy.spatial.distance import cdist  # Slow to import, and prediction does not need it.

    is_connected = np.zeros(len(rows), bool)
    for span in make_slices(len(centres), _ISOLATION_BLOCK_ROWS):  # The first mostly decides.
        distances = cdist(rows, centres[span])
        is_close = kernel.compute_log_values(distances) > _NEGLIGIBLE_LOG_KERNEL
        is_connected |= (is_close & (distances > 0)).any(axis=1)
        if is_connected.mean() > _MAX_CONNECTED_FRACTION:
            return False
    return True


def sample_row_indices(n_rows: int) -> HostArray:
    """Return the indices of as many rows as `compute_outlier_threshold` needs."""
    return np.random.default_rng(0).permutation(n_rows)[:_SAMPLE_SIZE]


@np.errstate(all="ignore")
def compute_outlier_threshold(
    host: Backend,
    kernel: Kernel,
    centres: HostArray,
    rows: HostArray,
    groups: tuple[HostArray, HostArray] | None = None,
) -> float:
    """Return p99 + 0.25·(p99 − median) of held-out distances to the nearest of `centres`.

    `rows` is a sample of training rows. Each is held out with its copies and with its group;
    `groups` is as in `NeighborIndex.query`.
    """
    count = min(len(centres), _MAX_COPIES + 1)
    distances = NeighborIndex(host, kernel, centres, count).query(rows, groups)[1]
    spread = math.sqrt(compute_squared_norms(kernel.center_and_scale(rows)).mean())
    copy_distance = _COPY_DISTANCE * min(1.0, spread) / kernel.scale
    n_copies = np.count_nonzero(distances <= copy_distance, axis=1)
    finds_itself = distances[:, 0] == 0  # Not if its group is excluded, or if it is no landmark.
    skipped = np.maximum(n_copies, min(count - 1, _REPLICATES + 1) * finds_itself)
    held_out = np.c_[distances, np.full(len(rows), copy_distance)][np.arange(len(rows)), skipped]
    if groups is not None and np.isinf(held_out).any():  # One group has nearly all the centres.
        return compute_outlier_threshold(host, kernel, centres, rows)
    median, high = np.percentile(held_out, [50, _PERCENTILE], method="higher")
    return float(max(high + _MARGIN * (high - median), _MIN_FACTOR * high))
