"""The kernel matrix K as a linear operator, and read-only access to a caller's precomputed K.

K is stored in tiles, or recomputed for each product.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from rawa_accel._backends import find_array_backend, get_array_backend
from rawa_accel._backends.base import Backend, KernelSpec, MatmulPrecision
from rawa_accel._core.kernel import Kernel, center_and_scale_with_norms, check_max_norm
from rawa_accel._utils.arrays import Array, HostArray, Tiles, make_slices
from rawa_accel._utils.progress import track_progress

type TileFunction = Callable[[int, int], Array]
"""Returns a new tile (i, j) of a matrix's lower triangle."""

# The side of a block whose transpose stays in a CPU's cache.
_HOST_BLOCK_SIZE = 128


class KernelPoints:
    """The rows of K as float64 `coordinates` (n, d) on the device, scaled so that γ is 1.

    `norms` (n,) holds each point's distance from the origin, with which its rounding error grows.
    """

    def __init__(
        self, coordinates: Array, spec: KernelSpec, norms: HostArray | None = None
    ) -> None:
        self.coordinates = coordinates
        self.spec = spec
        self.n_features = coordinates.shape[1]
        self.norms = np.zeros(len(self)) if norms is None else norms

    @classmethod
    def from_rows(
        cls,
        backend: Backend,
        kernel: Kernel,
        rows: Array,
        dots: MatmulPrecision = MatmulPrecision.FULL,
    ) -> "KernelPoints":
        """Center and scale `rows` (n, d), which are on the host or on the device."""
        coordinates, squared_norms = backend.compile(center_and_scale_with_norms)(
            backend.asarray(rows), backend.asarray(kernel.mean), kernel.scale, xp=backend.xp
        )
        norms = np.sqrt(backend.to_numpy(squared_norms))
        return cls(
            coordinates, kernel.get_spec(check_max_norm(norms.max()))._replace(dots=dots), norms
        )

    def __len__(self) -> int:
        return self.coordinates.shape[0]

    def get_diagonal(self) -> HostArray:
        return np.ones(len(self))

    def split(self, backend: Backend, tile: int, dtype: Any) -> list[Array]:
        """Return selections of `tile` consecutive rows each, for `compute_block`."""
        split_rows = backend.compile(_split_rows)
        return split_rows(self.coordinates, backend=backend, tile=tile, dtype=dtype)

    def select(self, backend: Backend, indices: HostArray, dtype: Any) -> Array:
        """Return the selection of the rows at `indices`, for `compute_block`."""
        take_rows = backend.compile(_take_rows)
        return take_rows(self.coordinates, backend.asarray(indices), xp=backend.xp, dtype=dtype)

    def compute_block(self, backend: Backend, rows: Array, columns: Array) -> Array:
        """Return K between two selections, as a new array."""
        return backend.compute_kernel_block(rows, columns, self.spec)

    def prepare_tiles(self, backend: Backend, bands: list[Array]) -> TileFunction:
        """Return a function that computes each tile of K once, for the `bands` from `split`."""
        return backend.prepare_kernel_tiles(bands, self.spec)


def _split_rows(rows: Array, *, backend: Backend, tile: int, dtype: Any) -> list[Array]:
    return backend.split_rows(backend.xp.astype(rows, dtype, copy=False), tile)


def _take_rows(rows: Array, indices: Array, *, xp: Any, dtype: Any) -> Array:
    return xp.astype(xp.take(rows, indices, axis=0), dtype, copy=False)


class PrecomputedKernel:
    """The interface of `KernelPoints` for a symmetric `matrix` on the host or on the device."""

    n_features = 0

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.norms = np.zeros(len(matrix))

    def __len__(self) -> int:
        return len(self.matrix)

    def get_diagonal(self) -> HostArray:
        return get_diagonal(self.matrix)

    def split(self, backend: Backend, tile: int, dtype: Any) -> list[Any]:
        return [(rows, dtype) for rows in make_slices(len(self), tile)]

    def select(self, backend: Backend, indices: HostArray, dtype: Any) -> Any:
        return indices, dtype

    def compute_block(self, backend: Backend, rows: Any, columns: Any) -> Array:
        keys, dtype = (rows[0], columns[0]), rows[1]
        if not any(isinstance(key, slice) for key in keys):
            return backend.asarray(take_submatrix(self.matrix, *keys), dtype)
        source = get_array_backend(self.matrix)
        block = self.matrix[tuple(k if isinstance(k, slice) else source.asarray(k) for k in keys)]
        # Solvers overwrite tiles, so the block must not be a view.
        return backend.asarray(source.xp.astype(block, block.dtype, copy=True), dtype)

    def prepare_tiles(self, backend: Backend, bands: list[Any]) -> TileFunction:
        return lambda i, j: self.compute_block(backend, bands[i], bands[j])


Nodes = KernelPoints | PrecomputedKernel


class KernelOperator:
    """K for the `nodes`, in `dtype`. Each product recomputes K, unless `store` was called.

    `tile` overrides the backend's tile size, and `verbose` shows progress.
    """

    def __init__(
        self, backend: Backend, nodes: Nodes, dtype: Any, verbose: bool = False, tile: int = 0
    ) -> None:
        self.backend = backend
        self.nodes = nodes
        self.dtype = dtype
        self.verbose = verbose
        self.tile = tile or backend.get_tile_size(len(nodes), nodes.n_features)
        self.bands = nodes.split(backend, self.tile, dtype)
        """The selection of the rows of each row of tiles."""
        self._tiles: Tiles = []

    def store(self) -> None:
        """Compute the lower triangle of K, and keep it for later products."""
        compute_tile = self.nodes.prepare_tiles(self.backend, self.bands)
        self._tiles = make_tiles(self.backend, len(self.bands), compute_tile, self.verbose)

    def get_tiles(self) -> Tiles:
        """Return the stored lower triangle of K, which is empty unless `store` was called."""
        return self._tiles

    def take_tiles(self) -> Tiles:
        """Return the lower triangle of K for the caller to overwrite, and stop storing it."""
        if not self._tiles:
            self.store()
        tiles, self._tiles = self._tiles, []
        return tiles

    def copy_tile(self, i: int, j: int) -> Array:
        """Return a new tile (i, j) of the lower triangle."""
        if self._tiles:
            return self.backend.xp.astype(self._tiles[i][j], self.dtype, copy=True)
        return self.nodes.compute_block(self.backend, self.bands[i], self.bands[j])

    def multiply(self, values: Array) -> Array:
        """Return K·values in float64, for float64 `values` (n, m)."""
        backend, xp = self.backend, self.backend.xp
        values = xp.astype(values, self.dtype, copy=False)
        if self._tiles:
            return backend.multiply_symmetric(self._tiles, values)
        if isinstance(self.nodes, KernelPoints):
            return backend.multiply_symmetric_kernel(xp.concat(self.bands), values, self.nodes.spec)
        return xp.concat([self.multiply_rows(band, values) for band in self.bands])

    def multiply_upcast(self, values: Array) -> Array:
        """Return the stored K times `values` (n, m), with float64 products and sums."""
        return self.backend.multiply_symmetric_upcast(self._tiles, values)

    def multiply_rows(self, rows: Any, values: Array) -> Array:
        """Recompute the selected `rows` of K, and multiply them by `values` (n, m) in `dtype`."""

        def multiply_band(band_and_values: tuple[Any, Array]) -> Array:
            band, band_values = band_and_values
            # A backend packs the second selection, which should be the smaller one.
            block = self.nodes.compute_block(self.backend, band, rows)
            return self.backend.multiply_transposed(block, band_values)

        pairs = zip(self.bands, self.backend.split_rows(values, self.tile), strict=True)
        return reduce(operator.add, self.backend.map(multiply_band, pairs))


def make_tiles(
    backend: Backend, count: int, compute_tile: TileFunction, verbose: bool = False
) -> Tiles:
    """Return a lower triangle with `count` tiles a side, computed in parallel."""
    positions = [(i, j) for i in range(count) for j in range(i + 1)]
    results = backend.map(lambda position: compute_tile(*position), positions)
    tiles = iter(list(track_progress(results, "Filling a matrix", verbose, len(positions))))
    return [[next(tiles) for _ in range(i + 1)] for i in range(count)]


def take_submatrix(matrix: Array, rows: HostArray, columns: HostArray) -> Array:
    """Return a copy of some rows and columns, on the device of `matrix`."""
    if (owner := find_array_backend(matrix)) is None:
        return matrix[np.ix_(rows, columns)]
    with owner.device_context():  # Indexing both axes at once would make an index for each entry.
        return matrix[owner.asarray(rows), :][:, owner.asarray(columns)]


def get_diagonal(matrix: Array) -> HostArray:
    """Return the diagonal on the host, in float64."""
    owner = get_array_backend(matrix)
    with owner.device_context():
        return owner.to_numpy(matrix.diagonal()).astype(np.float64)


def compute_row_sums(matrix: Array) -> HostArray:
    """Return the row sums on the host, in float64."""
    if (owner := find_array_backend(matrix)) is None:
        return np.einsum("ij->i", matrix, dtype=np.float64)
    with owner.device_context():
        return owner.to_numpy(owner.xp.sum(matrix, axis=1, dtype=owner.xp.float64))


def measure_asymmetry(matrix: Array, measure: Callable[[Array, Array], Array]) -> float:
    """Return the maximum of `measure(block, same block of the transpose)` under the diagonal."""
    owner, size = find_array_backend(matrix), len(matrix)
    spans = make_slices(size, _HOST_BLOCK_SIZE if owner is None else owner.get_tile_size(size))
    with get_array_backend(matrix).device_context():
        return max(
            float(measure(matrix[rows, columns], matrix[columns, rows].T).max())
            for i, rows in enumerate(spans)
            for columns in spans[: i + 1]
        )
