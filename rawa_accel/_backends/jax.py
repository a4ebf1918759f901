"""The JAX backend: the generic operations, jitted on few shapes, on a CPU or on GPUs."""

import inspect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rawa_accel._backends.base import CPU_PROFILE, Backend, KernelSpec, MatmulPrecision
from rawa_accel._backends.generic import add_scaled
from rawa_accel._backends.gpu import GPU_PROFILE, AcceleratorBackend, GpuArchitecture
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._utils.arrays import Array, HostArray, Tiles, round_up

if jax.__version_info__ < (0, 8, 1):
    raise ImportError(f"it needs JAX 0.8.1 or later, not {jax.__version__}")

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# Sharding gains nothing with fewer queries per device.
_MIN_SHARD_ROWS = 64
_FUSED_FEATURES = 8
# XLA's algorithms for the tensor cores, with the significant bits of the parts that they multiply.
_ALGORITHMS = {
    MatmulPrecision.SPLIT: ("BF16_BF16_F32_X3", 8),
    MatmulPrecision.COARSE: ("F16_F16_F32", 11),
}


class _StackedModel(NamedTuple):
    tiles: tuple[Array, Array]
    """The centres and the values, as stacks of equal tiles."""
    replicas: tuple[Array, Array]
    """The same on every device."""
    spec: KernelSpec


@cache
def _jit_function(function: Any) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return jax.jit(
        function, static_argnames=[p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    )


def _jit_method(method: Any, *static: str, donate: str | None = None) -> Any:
    return jax.jit(method, static_argnames=["self", *static], donate_argnames=donate)


class JaxBackend(AcceleratorBackend):
    """A backend that computes on `devices[0]`, and shards queries over all `devices`."""

    name = "jax"

    def __init__(self, devices: tuple[Any, ...]) -> None:
        super().__init__(jnp, devices[0])
        self.is_gpu = self.device.platform != "cpu"
        self.n_devices = len(jax.local_devices(backend=self.device.platform))
        capability = str(getattr(self.device, "compute_capability", ""))  # NVIDIA GPUs only.
        match = re.fullmatch(r"(\d+)\.(\d+)", capability)
        self._architecture = GpuArchitecture(int(match[1]), int(match[2])) if match else None
        self.profile = CPU_PROFILE._replace(byte=12.0, call=5e6, tile_call=1e7)
        if self.is_gpu:
            cost = self._architecture.float64_cost if self._architecture else GPU_PROFILE.float64
            # Bands of several tiles would have unequal shapes, each compiled separately.
            self.profile = GPU_PROFILE._replace(float64=cost, call=3e9, tile_call=3e9, band_tiles=1)
        self._tile_size = 4096 if self.is_gpu else 1024
        self._mesh = Mesh(np.array(devices), ("rows",))
        # The (queries, centres) of one block of the product: it fits a cache, or fills a GPU.
        self._block_shape = (16384, 4096) if self.is_gpu else (512, 1024)

    def describe(self) -> str:
        return f"{self._mesh.size} × {self.device.device_kind}, JAX {jax.__version__}"

    @contextmanager
    def device_context(self) -> Iterator[None]:
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),  # Otherwise float32 means TF32 on a GPU.
            jax.default_device(self.device),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            try:
                yield
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise MemoryError(str(error)) from error
                raise

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if isinstance(array, jax.Array):
            return jax.device_put(array.astype(dtype or array.dtype), self.device)
        # On a CPU JAX may share the memory it is given, and reads it later.
        return jax.device_put(np.array(array, dtype, order="C"), self.device)

    def to_numpy(self, array: Array) -> HostArray:
        return np.array(array)

    def get_result_dtype(self, dtype: Any) -> Any:
        return jax.dtypes.canonicalize_dtype(dtype)  # With x64 off, JAX has no float64.

    def get_free_bytes(self) -> int:
        statistics = self.device.memory_stats() if self.is_gpu else None
        if not statistics or "bytes_limit" not in statistics:
            return super().get_free_bytes()
        return int(statistics["bytes_limit"] - statistics["bytes_in_use"])

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        return _jit_function(function)

    def stream(
        self, function: Callable[[Array], Array], batches: Iterable[HostArray]
    ) -> Iterator[HostArray]:
        pending = None
        for batch in batches:
            # Padding on the host compiles nothing. The next batch starts before this one is read.
            padded = np.take(
                batch, np.arange(self.get_padded_size(len(batch))), axis=0, mode="clip"
            )
            with self.device_context():
                started = function(jax.device_put(padded, self.device)), len(batch)
            if pending is not None:
                yield np.asarray(pending[0])[: pending[1]]
            pending = started
        if pending is not None:
            yield np.asarray(pending[0])[: pending[1]]

    def apply(self, function: Callable[[Array], Array], batch: Array) -> Array:
        size = len(batch)
        return function(_pad_rows(self.asarray(batch), self.get_padded_size(size)))[:size]

    def get_batch_size(self, n_queries: int, n_centres: int, n_features: int, n_values: int) -> int:
        max_rows = (2**25 if self.is_gpu else 2**21) // (n_features + n_values)
        rows = min(max(1, max_rows), 8 * self._block_shape[0] * self._mesh.size)
        return 1 << (rows.bit_length() - 1)

    def get_tile_size(self, size: int, n_features: int = 0) -> int:
        if size <= self._tile_size or size != self.get_padded_size(size):
            return self._tile_size
        # Equal tiles, since a shorter last one would be compiled separately.
        counts = itertools.count(-(-size // self._tile_size))
        return size // next(count for count in counts if size % count == 0)

    def get_padded_size(self, size: int) -> int:
        if size <= 256:
            return 1 if size == 1 else 64 if size <= 64 else 256
        # Four sizes for each power of two, until the extra rows would cost more than compiling.
        return round_up(size, min(2 * self._tile_size, 1 << (size.bit_length() - 3)))

    def split_rows(self, array: Array, tile: int) -> list[Array]:
        return [array] if len(array) <= tile else self._split_rows(array, tile)

    def supports_precision(self, dots: MatmulPrecision, n_features: int) -> bool:
        return self._architecture is not None and self._architecture.prefers_tensor_cores(
            dots, n_features
        )

    def get_roundoff(self, n_features: int, dots: MatmulPrecision = MatmulPrecision.FULL) -> float:
        if self._architecture and self.supports_precision(dots, n_features):
            return self._architecture.get_roundoff(dots, n_features, _ALGORITHMS[dots][1])
        return super().get_roundoff(n_features)

    def compute_dot_products(self, a: Array, b: Array, dots: MatmulPrecision) -> Array:
        is_supported = a.dtype == jnp.float32 and self.supports_precision(dots, a.shape[1])
        return jnp.matmul(a, b.T, precision=_ALGORITHMS[dots][0] if is_supported else None)

    def multiply_symmetric(self, tiles: Tiles, values: Array) -> Array:
        sums, side = self.asarray(np.zeros(values.shape)), len(tiles[0][0])
        for i, row in enumerate(tiles):
            for j, tile in enumerate(row):
                sums = self._add_tile(sums, tile, values, i * side, j * side)
        return sums

    @partial(jax.jit, static_argnames="self", donate_argnames="sums")
    def _add_tile(self, sums: Array, tile: Array, values: Array, top: int, left: int) -> Array:
        """Add a tile's products to `sums`. `top` and `left` are traced, to avoid recompilation."""
        slice_rows = jax.lax.dynamic_slice_in_dim
        product = tile @ slice_rows(values, left, tile.shape[1])
        mirrored = jax.lax.cond(
            top == left,
            lambda: jnp.zeros((tile.shape[1], values.shape[1]), tile.dtype),
            lambda: self.multiply_transposed(tile, slice_rows(values, top, len(tile))),
        )
        for start, part in ((top, product), (left, mirrored)):
            total = slice_rows(sums, start, len(part)) + part
            sums = jax.lax.dynamic_update_slice_in_dim(sums, total, start, 0)
        return sums

    _split_rows = _jit_method(Backend.split_rows, "tile")
    assemble_matrix = _jit_method(Backend.assemble_matrix)
    compute_kernel_block = _jit_method(Backend.compute_kernel_block, "spec")
    multiply_normal = _jit_method(Backend.multiply_normal, "spec")
    compute_cholesky = _jit_method(Backend.compute_cholesky, donate="tile")
    subtract_product = _jit_method(Backend.subtract_product, donate="tile")
    divide_tile = _jit_method(Backend.divide_tile, donate="tile")

    @partial(jax.jit, static_argnames="self")
    def multiply_transposed(self, a: Array, b: Array) -> Array:
        # Without barriers XLA transposes the large operand, which is 10 times slower on a CPU.
        barrier = jax.lax.optimization_barrier
        return barrier(barrier(b.T) @ a).T

    @partial(jax.jit, static_argnames=["self", "transpose"])
    def solve_triangular(self, factor: Array, rhs: Array, transpose: bool) -> Array:
        return jax.scipy.linalg.solve_triangular(factor, rhs, lower=True, trans=int(transpose))

    def branch(
        self, condition: Array, if_true: Callable[[], Array], if_false: Callable[[], Array]
    ) -> Array:
        return jax.lax.cond(condition, if_true, if_false)

    def compute_squared_distances(self, a: Array, b: Array) -> Array:
        # An unrolled sum fuses into one pass; a reduction over features would not vectorise.
        width = min(a.shape[1], _FUSED_FEATURES)

        def group_features(points: Array) -> Array:
            padded = _pad_rows(points.T, round_up(points.shape[1], width), "constant")
            return padded.reshape(-1, width, len(points))

        def add_group(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
            return sum(((x[:, None] - z) ** 2 for x, z in zip(*group, strict=True)), total), None

        return jax.lax.scan(
            add_group, jnp.zeros((len(a), len(b)), a.dtype), (group_features(a), group_features(b))
        )[0]

    def pack_model(self, centres: Array, values: Array, spec: KernelSpec) -> _StackedModel:
        tile = min(self._block_shape[1], self.get_padded_size(len(centres)))
        tiles = _stack_tiles(centres, values, tile)
        return _StackedModel(tiles, jax.device_put(tiles, self._get_sharding()), spec)

    def multiply_kernel(self, queries: Array, packed_model: _StackedModel) -> tuple[Array, Array]:
        size, count = len(queries), self._mesh.size
        if count == 1 or size < count * _MIN_SHARD_ROWS:
            return self._multiply_tiled(queries, packed_model.tiles, packed_model.spec)
        shards = jax.device_put(
            _pad_rows(queries, round_up(size, count)), self._get_sharding("rows")
        )
        results = self._multiply_sharded(shards, packed_model.replicas, packed_model.spec)
        scores, log_scales = jax.device_put(results, self.device)
        return scores[:size], log_scales[:size]

    def _get_sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    @partial(jax.jit, static_argnames=["self", "spec"])
    def _multiply_sharded(
        self, queries: Array, tiles: Any, spec: KernelSpec
    ) -> tuple[Array, Array]:
        rows = PartitionSpec("rows")
        return jax.shard_map(
            partial(self._multiply_tiled, spec=spec),
            mesh=self._mesh,
            in_specs=(rows, PartitionSpec()),
            out_specs=rows,
            check_vma=False,
        )(queries, tiles)

    @partial(jax.jit, static_argnames=["self", "spec"])
    def _multiply_tiled(self, queries: Array, tiles: Any, spec: KernelSpec) -> tuple[Array, Array]:
        size = len(queries)
        n_blocks = -(-size // self._block_shape[0])
        height = -(-size // n_blocks)

        def multiply_block(block: Array) -> tuple[Array, Array]:
            def add_tile(total: list[Array], tile: Any) -> tuple[list[Array], Array]:
                part = self.multiply_scaled(block, tile[0], tile[1], spec)
                return add_scaled(total, part, xp=jnp), None

            zeros = jnp.zeros(height)
            start = [jnp.zeros((height, tiles[1].shape[2])), zeros - jnp.inf, zeros]
            (scores, log_scales, offsets), _ = jax.lax.scan(add_tile, start, tiles)
            return scores, log_scales + offsets

        blocks = _pad_rows(queries, n_blocks * height).reshape(n_blocks, height, -1)
        scores, log_scales = jax.lax.map(multiply_block, blocks)
        return scores.reshape(n_blocks * height, -1)[:size], log_scales.reshape(-1)[:size]


def _pad_rows(rows: Array, size: int, mode: str = "edge") -> Array:
    """Pad `rows` to `size`, by default with the last row: zeros could be far from the data."""
    return rows if size == len(rows) else jnp.pad(rows, [(0, size - len(rows)), (0, 0)], mode)


@partial(jax.jit, static_argnames="tile")
def _stack_tiles(centres: Array, values: Array, tile: int) -> tuple[Array, Array]:
    size = round_up(len(centres), tile)
    return (
        _pad_rows(centres, size).reshape(size // tile, tile, -1),
        _pad_rows(values, size, "constant").reshape(size // tile, tile, -1),
    )


_get_backend = cache(JaxBackend)


@cache
def _initialize_jax() -> None:
    """Initialise JAX, unless the user has, without preallocating 75% of each GPU's memory."""
    was_unset = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        jax.local_devices()
    finally:
        if was_unset:
            os.environ.pop(_PREALLOCATE, None)


def open_device(kind: str | None, index: int | None) -> JaxBackend:
    try:
        _initialize_jax()
        devices = jax.local_devices(backend=kind)
    except RuntimeError as error:
        raise BackendUnavailableError(
            f"JAX has no {kind or 'working'} device ({error}). For a GPU, install NVIDIA's driver "
            'and run: pip install "jax[cuda13]".'
        ) from error
    if index is not None and index >= len(devices):
        raise BackendUnavailableError(f"JAX has no device {index}: it sees {len(devices)}.")
    return _get_backend(tuple(devices) if index is None else (devices[index],))


def get_array_backend(array: Array) -> JaxBackend:
    first = min(array.devices(), key=lambda device: device.id)
    devices = jax.local_devices(backend=first.platform)
    # An array that the user placed on another device stays on that one alone.
    return _get_backend(tuple(devices) if first == devices[0] else (first,))
