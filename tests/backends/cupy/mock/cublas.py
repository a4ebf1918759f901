"""The cuBLAS routines under CuPy's wrappers, on raw column-major memory as in the library."""

import ctypes
from functools import partial

import numpy as np
import scipy.linalg

from tests.backends.cupy.emulation import multiply_like_tensor_cores
from tests.backends.cupy.mock.runtime import CUDA_R_16F, CUDA_R_32F, machine
from tests.backends.cupy.mock.usage import get_usage

CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C = range(3)
CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER = range(2)
CUBLAS_DIAG_NON_UNIT = CUBLAS_SIDE_LEFT = CUBLAS_POINTER_MODE_HOST = 0
CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT = 68, -1


class CUBLASError(RuntimeError):
    pass


def raise_injected_error():
    if machine.cublas_errors:
        raise CUBLASError(machine.cublas_errors.pop(0))


def getPointerMode(handle):
    return CUBLAS_POINTER_MODE_HOST


def setPointerMode(handle, mode):
    assert mode == CUBLAS_POINTER_MODE_HOST


def _view_matrix(dtype, address, shape=(1, 1), leading=1, trans=CUBLAS_OP_N):
    height, width = shape[::-1] if trans else shape
    assert leading >= max(1, height), "CUBLAS_STATUS_INVALID_VALUE"
    size = np.dtype(dtype).itemsize
    memory = (ctypes.c_char * (size * (leading * (width - 1) + height))).from_address(address)
    matrix = np.ndarray((height, width), dtype, memory, strides=(size, size * leading))
    return matrix.T if trans else matrix


def _gemm(dtype, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    view = partial(_view_matrix, dtype)
    product = view(a, (m, k), lda, transa) @ view(b, (k, n), ldb, transb)
    view(c, (m, n), ldc)[...] = view(alpha) * product + view(beta) * view(c, (m, n), ldc)


def _syrk(dtype, handle, uplo, trans, n, k, alpha, a, lda, beta, c, ldc):
    view = partial(_view_matrix, dtype)
    a, c, lower = view(a, (n, k), lda, trans), view(c, (n, n), ldc), np.tri(n, dtype=bool)
    triangle = lower if uplo == CUBLAS_FILL_MODE_LOWER else lower.T
    np.copyto(c, view(alpha) * (a @ a.T) + view(beta) * c, where=triangle)


def _trsm(dtype, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
    assert (side, diag) == (CUBLAS_SIDE_LEFT, CUBLAS_DIAG_NON_UNIT)
    view = partial(_view_matrix, dtype)
    a, b, lower = view(a, (m, m), lda), view(b, (m, n), ldb), uplo == CUBLAS_FILL_MODE_LOWER
    b[...] = scipy.linalg.solve_triangular(a, view(alpha) * b, trans, lower, check_finite=False)


def _gemm_ex(handle, transa, transb, m, n, k, alpha, *rest):
    a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute_type, algorithm = rest
    assert (a_type, b_type, c_type) == (CUDA_R_16F, CUDA_R_16F, CUDA_R_32F)
    assert (compute_type, algorithm) == (CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT)
    assert lda % 8 == ldb % 8 == 0, "the fastest kernels need rows of whole 16-byte loads"
    assert _view_matrix(np.float32, beta) == 0
    a, b = (
        _view_matrix(np.float16, a, (m, k), lda, transa),
        _view_matrix(np.float16, b, (k, n), ldb, transb),
    )
    product = multiply_like_tensor_cores(b.T, a, machine.gpu_model.group, machine.gpu_model.bits).T
    _view_matrix(np.float32, c, (m, n), ldc)[...] = _view_matrix(np.float32, alpha) * product


def _make_routine(function, *dtype):
    def call(*args):
        raise_injected_error()
        get_usage().launches[function.__name__.strip("_")] += 1
        function(*dtype, *args)

    return call


sgemm, dgemm = _make_routine(_gemm, np.float32), _make_routine(_gemm, np.float64)
ssyrk, dsyrk = _make_routine(_syrk, np.float32), _make_routine(_syrk, np.float64)
strsm, dtrsm = _make_routine(_trsm, np.float32), _make_routine(_trsm, np.float64)
gemmEx = _make_routine(_gemm_ex)
