"""What the CuPy, JAX and torch backends share on a GPU."""

import logging
from typing import NamedTuple

from rawa_accel._backends.base import Backend, DeviceProfile, MatmulPrecision
from rawa_accel._backends.registry import import_backend
from rawa_accel._utils.arrays import Array

logger = logging.getLogger(__name__)

GPU_PROFILE = DeviceProfile(
    float64=2.0,
    byte=20.0,
    call=1e9,
    shares_memory=False,
    eigh_matrices=7,
    min_pivot_block=256,
    band_tiles=4,
    block_elements=2**24,
)
# From these feature counts, tensor cores save more than storing the dot products costs.
MIN_TENSOR_CORE_FEATURES = 128
_MIN_CONSUMER_TENSOR_CORE_FEATURES = 512
# All three libraries call cuSOLVER, whose workspace size overflows for a larger matrix.
_MAX_EIGH_ROWS = 23_000


class GpuArchitecture(NamedTuple):
    """A compute capability. For an AMD GPU it is the start of the `gfx` number."""

    major: int
    minor: int
    is_amd: bool = False

    @property
    def is_data_centre(self) -> bool:
        if self.is_amd:
            return self.major == 9
        return self.major == 10 or (self.minor == 0 and 6 <= self.major <= 9)

    @property
    def float64_cost(self) -> float:
        """The value of `DeviceProfile.float64`."""
        if self.is_data_centre and self[:2] != (10, 3):
            return 2.0
        return 32.0 if self.is_amd or self.major < 8 else 64.0

    def prefers_tensor_cores(
        self, dots: MatmulPrecision, n_features: int, min_features: int = MIN_TENSOR_CORE_FEATURES
    ) -> bool:
        """Return whether the precision `dots` should beat float32 on `n_features` features.

        `min_features` is the threshold on a data-centre GPU.
        """
        if self.is_amd or self.major < 8 or dots is MatmulPrecision.FULL:
            return False
        if self.is_data_centre:
            return n_features >= min_features
        # A consumer GPU only doubles its float32 rate, and SPLIT needs three products.
        return dots is MatmulPrecision.COARSE and n_features >= _MIN_CONSUMER_TENSOR_CORE_FEATURES

    def get_roundoff(self, dots: MatmulPrecision, n_features: int, part_bits: int = 11) -> float:
        """Return `Backend.get_roundoff` for 16-bit parts with `part_bits` significant bits."""
        significant_bits = part_bits * (2 if dots is MatmulPrecision.SPLIT else 1)
        # Tensor cores truncate their sums, so those errors do not average out.
        accumulator_bits = 25 if self.major == 8 else 26
        return 2.0 ** (1 - significant_bits) + n_features * 2.0**-accumulator_bits


class AcceleratorBackend(Backend):
    """A backend whose device may be a GPU."""

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        if not self.is_gpu or len(matrix) <= _MAX_EIGH_ROWS:
            return super().eigh(matrix)
        host = import_backend("numpy").open_device(None, None)
        required_bytes, free_bytes = 4 * matrix.nbytes, host.get_free_bytes()
        cause = (
            f"A GPU eigendecomposition supports at most {_MAX_EIGH_ROWS:,} rows, "
            f"and this matrix has {len(matrix):,}."
        )
        if required_bytes > free_bytes:
            raise MemoryError(
                f"{cause} The CPU would need {required_bytes:,} bytes of memory for it, and "
                f"{free_bytes:,} are free. Use fewer rows or landmarks, or a regularization of "
                "1e-6 or more with a solver other than 'eigh'."
            )
        logger.warning("%s Falling back to the CPU, which is much slower.", cause)
        values, vectors = host.eigh(self.to_numpy(matrix))
        # LAPACK returns column-major vectors, so the transpose uploads without a host copy.
        return self.asarray(values), self.asarray(vectors.T).T
