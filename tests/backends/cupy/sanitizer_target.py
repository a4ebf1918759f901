"""The program that compute-sanitizer runs: the validation of each branch of each CUDA kernel.

benchmarks/gpu_check.py runs this module. With the argument --tiny it uses the mock for CuPy.
"""

import sys
from contextlib import nullcontext

from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from tests.backends.cupy.mock import install_mock


def validate_kernels(tiny):
    import cupy

    from rawa_accel._backends.cupy.product import ROWS_PER_THREAD, ProductKernel
    from rawa_accel._backends.cupy.tiles import BlockKernel, SymmetricKernel

    if not tiny:
        cupy.cuda.set_allocator(None)  # Inside a pool, a stray access would look valid.
    backend = open_backend("cupy")
    expanded, root = KernelSpec(root=False, direct=False), KernelSpec(root=True, direct=True)
    variants = []
    for bits, rows in ROWS_PER_THREAD.items():
        variants += [ProductKernel(bits, expanded, 10, each, False) for each in (1, rows[10])]
        variants += [
            ProductKernel(bits, root, 4, rows[4], True),
            BlockKernel(bits, root),
            SymmetricKernel(bits, 10),
        ]
    split = expanded._replace(dots=MatmulPrecision.SPLIT)
    if backend.supports_precision(MatmulPrecision.SPLIT, 1024):
        variants += [
            ProductKernel(32, split, 10, ROWS_PER_THREAD[32][10], each) for each in (False, True)
        ]
        variants += [BlockKernel(32, split)]
    with backend.device_context():
        assert all(map(backend.validator.is_valid, variants)), backend.validator.failures
    print(f"{len(variants)} variants passed")


if __name__ == "__main__":
    with install_mock() if (tiny := "--tiny" in sys.argv) else nullcontext():
        validate_kernels(tiny)
