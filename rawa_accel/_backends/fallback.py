"""Finishing a job on NumPy when the GPU that `backend="auto"` chose for it fails."""

import logging
from collections.abc import Callable
from typing import Any

from rawa_accel._backends import Device, auto, open_backend, select_backend
from rawa_accel._backends.base import Backend

logger = logging.getLogger(__name__)


def run_on_backend[Result](
    job: Callable[[Backend], Result],
    name: str,
    device: Device,
    data: Any,
    operations: float,
    float64: bool = False,
) -> Result:
    """Call `run_with_fallback` on the backend that `select_backend` gives for these arguments."""
    return run_with_fallback(job, select_backend(name, device, data, operations, float64), name)


def run_with_fallback[Result](
    job: Callable[[Backend], Result], backend: Backend, name: str
) -> Result:
    """Return `job(backend)`, or `job` on NumPy if the GPU fails and `name` is "auto".

    `name` is the user's `backend` parameter. `job` must have no side effect until it succeeds.
    """
    try:
        return job(backend)
    except Exception as error:
        if name != "auto" or not backend.is_device_failure(error):
            raise
        # The traceback would keep the failed attempt's arrays alive during the second.
        failure = error.with_traceback(None)
    logger.warning(
        "The %s backend failed (%s: %s). The job restarts on the CPU, with backend='numpy'.",
        backend.name,
        type(failure).__name__,
        failure,
    )
    result = job(open_backend("numpy"))
    # Only now is it certain that the cause was not in the job, as in a user's scorer.
    auto.history.record_failure(backend, failure)
    return result
