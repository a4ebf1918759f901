"""The time and memory of the steps of a fit, and the warning that precedes a slow one.

The unit of cost is one operation of a float32 matrix product. Costs are counted and never timed, so
the same job with the same free memory always selects the same solver.
"""

import math
from time import perf_counter
from typing import Any

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._utils.progress import format_duration, logger

_EXP_OPERATIONS = 50
# The memory to spend on storing K, by the limit on the cost of recomputing it over that of reading
# it. The first write to so much memory may take as long as several products.
_STORAGE_BYTES_BY_RATIO = {2.0: 2e9, 4.5: 6e9}
# The memory to spend on a preconditioner without a stored K, unless far more is free.
_PRECONDITIONER_BYTES = 2e9
# A stored K leaves memory for a preconditioner with this many columns.
_RESERVED_RANK = 5000

_MIN_REPORTED_SECONDS = 60.0
# Operations a second that even a slow device reaches. A job that is quick at it is not timed.
_MIN_CPU_RATE, _MIN_GPU_RATE = 3e10, 2e12
_TIMED_PRODUCTS = 32


class CostModel:
    """Costs on `backend` for a kernel of `size` rows in `dtype`, and `class_count` columns of Y.

    `n_features` is 0 for a precomputed kernel.
    """

    def __init__(
        self, backend: Backend, size: int, n_features: int, class_count: int, dtype: Any
    ) -> None:
        self.backend = backend
        self.profile = backend.profile
        self.size = size
        self.n_features = n_features
        self.class_count = class_count
        self.dtype = dtype
        self.itemsize = 4 if dtype == backend.xp.float32 else 8
        self.tile_size = backend.get_tile_size(size, n_features)
        self.usable_bytes = backend.get_usable_bytes()
        self.workspace_bytes = size * (20.0 * n_features + 96.0 * class_count)
        """The memory of the copies of the points, and of the solver's vectors."""
        self.available_bytes = max(0.0, self.usable_bytes - self.workspace_bytes)

    def with_dtype(self, dtype: Any) -> "CostModel":
        """Return the costs of the same problem in another `dtype`."""
        return CostModel(self.backend, self.size, self.n_features, self.class_count, dtype)

    # Memory

    @property
    def kernel_bytes(self) -> float:
        """The memory of the lower triangle of K, with a few temporary tiles."""
        return self.size * (self.size + min(self.size, 3 * self.tile_size)) / 2 * self.itemsize

    @property
    def stores_kernel(self) -> bool:
        """Whether products should read a stored K, which must leave memory for a preconditioner."""
        reserved_bytes = min(0.6 * self.kernel_bytes, _RESERVED_RANK * self.size * self.itemsize)
        max_bytes = self.available_bytes - reserved_bytes
        cost_ratio = self._estimate_matrix_free_product() / self._estimate_stored_product()
        if self.n_features > 0 and self.profile.shares_memory:
            limits = [size for ratio, size in _STORAGE_BYTES_BY_RATIO.items() if cost_ratio < ratio]
            max_bytes = min([max_bytes, *limits])
        return self.kernel_bytes <= max_bytes

    @property
    def max_rank(self) -> int:
        """The number of columns of length `size` that a preconditioner may hold."""
        available = self.available_bytes
        if self.stores_kernel:
            available -= self.kernel_bytes
        elif self.profile.shares_memory:
            available = min(available, max(_PRECONDITIONER_BYTES, available / 12))
        else:
            available /= 2
        max_columns = 0.8 * available / (self.size * self.itemsize)
        max_gram_size = math.sqrt(available / 200)
        return int(min(max_columns, max_gram_size, self.size // 2))

    # Elementary costs

    def estimate_arithmetic(self, operation_count: float) -> float:
        """Return the cost of `operation_count` operations of a matrix product in `dtype`."""
        return operation_count * (self.profile.float64 if self.itemsize == 8 else 1.0)

    def estimate_reading(self, element_count: float) -> float:
        """Return the cost of reading `element_count` elements from memory."""
        return element_count * self.itemsize * self.profile.byte

    def estimate_kernel(self, pair_count: float) -> float:
        """Return the cost of computing `pair_count` kernel values."""
        return self.estimate_arithmetic(pair_count * (2 * self.n_features + _EXP_OPERATIONS))

    def estimate_class_product(self, element_count: float) -> float:
        """Return the cost of a matrix times `class_count` columns, which runs below the peak."""
        return self.estimate_arithmetic(3.2 * element_count * self.class_count)

    # Operations on the whole kernel

    def estimate_storing(self) -> float:
        """Return the cost of writing the lower triangle of K to new memory."""
        return 4 * self.estimate_reading(self.size**2 / 2)

    def estimate_operator(self) -> float:
        """Return the cost of computing and storing K, or 0 if products are matrix-free."""
        if not self.stores_kernel:
            return 0.0
        return self.estimate_kernel(self.size**2 / 2) + self.estimate_storing()

    def estimate_product(self) -> float:
        """Return the cost of K times `class_count` columns."""
        if self.stores_kernel:
            return self._estimate_stored_product()
        return self._estimate_matrix_free_product()

    def _estimate_stored_product(self) -> float:
        overhead = (self.size / self.tile_size + 1) ** 2 / 2 * self.profile.tile_call
        reading = self.estimate_reading(self.size**2 / 2)
        return max(reading, self.estimate_class_product(self.size**2)) + overhead

    def _estimate_matrix_free_product(self) -> float:
        kernel = self.estimate_kernel(self.size**2 * self.profile.recomputed_fraction)
        return kernel + self.estimate_class_product(self.size**2)

    def estimate_factorization(self) -> float:
        """Return the cost of the Cholesky factorization of K."""
        overhead = (self.size / self.tile_size + 1) ** 3 / 6 * self.profile.call
        return 1.1 * self.estimate_arithmetic(self.size**3 / 3) + overhead

    def estimate_application(self, element_count: float) -> float:
        """Return the cost of applying a preconditioner that reads `element_count` elements."""
        return self.estimate_reading(element_count) + self.estimate_class_product(element_count)

    def estimate_iteration(self) -> float:
        """Return the cost of one conjugate gradient iteration, without its preconditioner."""
        vector_elements = self.size * self.class_count
        updates = vector_elements * (
            200 * self.profile.byte + 14 * self.class_count * self.profile.float64
        )
        return self.estimate_product() + updates + 60 * self.profile.call


def log_estimated_duration(backend: Backend, size: int, operations: float) -> None:
    """Log a warning if a fit of `size` rows and so many `operations` should take over a minute."""
    if operations < _MIN_REPORTED_SECONDS * (_MIN_GPU_RATE if backend.is_gpu else _MIN_CPU_RATE):
        return
    if (seconds := operations / _measure_rate(backend, size)) > _MIN_REPORTED_SECONDS:
        logger.warning(
            "Fitting %s rows should take about %s.", f"{size:,}", format_duration(seconds)
        )


def _measure_rate(backend: Backend, size: int) -> float:
    """Return the operations a second of float32 tile products, on the threads that a fit has."""
    side = min(backend.get_tile_size(size), 4096)
    tile = backend.asarray(np.ones((side, side), np.float32))

    def multiply_tiles(count: int) -> None:
        list(backend.map(lambda _: float((tile @ tile)[0, 0]), range(count)))

    multiply_tiles(2)  # The first products may include compilation.
    start = perf_counter()
    multiply_tiles(_TIMED_PRODUCTS)
    return _TIMED_PRODUCTS * 2.0 * side**3 / (perf_counter() - start)
