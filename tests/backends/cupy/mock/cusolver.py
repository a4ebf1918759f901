"""The cuSOLVER routines that the backend calls itself."""

import numpy as np
from scipy.linalg import get_lapack_funcs

from tests.backends.cupy.mock.cublas import CUBLAS_FILL_MODE_LOWER, _make_routine, _view_matrix

_WORKSPACE = 7


def _potrf(dtype, handle, uplo, n, a, lda, work, lwork, info):
    assert lwork >= _WORKSPACE
    a = _view_matrix(dtype, a, (n, n), lda)
    factor, status = get_lapack_funcs("potrf", [a])(a, uplo == CUBLAS_FILL_MODE_LOWER, clean=False)
    # What a failed factorisation leaves behind need not look wrong.
    a[...] = np.eye(n) if status else factor
    _view_matrix(np.int32, info)[...] = status


def spotrf_bufferSize(handle, uplo, n, a, lda):
    return _WORKSPACE


dpotrf_bufferSize = spotrf_bufferSize
spotrf, dpotrf = _make_routine(_potrf, np.float32), _make_routine(_potrf, np.float64)
