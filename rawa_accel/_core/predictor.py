"""The prediction methods of a fitted model. They need no scikit-learn."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from rawa_accel._backends import Device, convert_like, find_array_backend, open_backend
from rawa_accel._backends.base import Backend
from rawa_accel._backends.fallback import run_on_backend, run_with_fallback
from rawa_accel._core.calibration import Calibrator
from rawa_accel._core.calibration.held_out import LazyCalibration
from rawa_accel._core.calibration.platt import PlattCalibrator, compute_platt_probabilities
from rawa_accel._core.calibration.softmax import compute_softmax_probabilities
from rawa_accel._core.inference.batches import READ_ELEMENTS, BatchRunner, run_passes
from rawa_accel._core.inference.model import DeviceModel, Model, apply_log_scales
from rawa_accel._core.inference.neighbors import compute_outlier_threshold, sample_row_indices
from rawa_accel._core.inference.passes import ApproximatePass, PassCache
from rawa_accel._core.targets import Head, MultiLabelHead
from rawa_accel._utils.arrays import Array, HostArray, make_slices, require_finite
from rawa_accel._utils.progress import track_rows
from rawa_accel._utils.threads import LockPerProcess


class PredictOptions(TypedDict, total=False):
    """The keyword arguments of every prediction method."""

    backend: str
    device: Device
    verbose: bool
    total_rows: int | None
    """The estimated size of the whole job, if the rows are one batch of it."""


class _Output(NamedTuple):
    """How a prediction method derives its result from the scores."""

    function: Callable[..., Array]
    """Runs on the device: (scores, log_scales, logit_mask, *arguments) ↦ a result for each row."""
    empty: HostArray
    """The result for no rows, which gives the type and the trailing shape."""
    arguments: tuple[Any, ...] = ()
    decode: Callable[[HostArray], HostArray] | None = None
    """Runs on the host, on each batch's result. Without it, results take the rows' array type."""
    has_log_scales: bool = False
    """Whether the caller reads the log scales that come with the labels."""


class Predictor:
    """A fitted model, with a cache of device copies that pickling drops. Threads may share one.

    `rows` is a device array, or anything that slices like a matrix of shape (n_rows, n_features).
    `fit_backend` is the `backend` parameter of the fit, which a lazy calibration still obeys.
    """

    def __init__(
        self,
        model: Model,
        calibrator: Calibrator | LazyCalibration,
        head: Head,
        fit_backend: str = "auto",
    ) -> None:
        self.model, self.head = model, head
        self._calibrator, self._fit_backend = calibrator, fit_backend
        self._device_models: dict[Backend, DeviceModel] = {}
        self._pass_caches: dict[Backend, PassCache] = {}
        self._lock = LockPerProcess()

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model, self.calibrator, self.head)

    @property
    def calibrator(self) -> Calibrator:
        """The map to probabilities. It is fitted at first use, since scores do not need it."""
        with self._lock():
            if not isinstance(self._calibrator, Calibrator):
                lazy = self._calibrator
                self._calibrator = run_with_fallback(lazy.run, lazy.backend, self._fit_backend)
            return self._calibrator

    @cached_property
    def outlier_threshold(self) -> float | None:
        """The distance beyond which a row is far from all centres. None for a precomputed K."""
        kernel, centres = self.model.kernel, self.model.centres
        if kernel is None or centres is None:
            return None
        sample = centres[sample_row_indices(len(centres))]  # The centres are training rows too.
        threshold = compute_outlier_threshold(open_backend("numpy"), kernel, centres, sample)
        return threshold if math.isfinite(threshold) else None

    def predict(self, rows: Any, **options: Unpack[PredictOptions]) -> HostArray:
        """Return a host array of labels or, for a multi-label model, a matrix of 0 and 1."""
        head = self.head
        if not isinstance(head, MultiLabelHead):
            output = _Output(
                _select_classes,
                head.classes[:0],
                decode=lambda result: head.classes[result[:, 0].astype(np.intp)],
            )
        else:
            calibrator: Any = self.calibrator
            output = self._get_probability_output()._replace(
                empty=np.empty((0, len(head.classes)), head.dtype), decode=calibrator.select_labels
            )
        return self._compute(output, rows, **options)

    def predict_indices_with_log_scales(
        self, rows: Any, **options: Unpack[PredictOptions]
    ) -> tuple[HostArray, HostArray]:
        """Return a single-label model's class indices, and approximate `log_scales`."""
        output = _Output(_select_classes, np.empty((0, 2)), decode=np.asarray, has_log_scales=True)
        result = self._compute(output, rows, **options)
        return result[:, 0].astype(np.intp), result[:, 1]

    def predict_proba(self, rows: Any, **options: Unpack[PredictOptions]) -> Any:
        """Return probabilities of shape (n_rows, n_classes), in the array type of `rows`."""
        return self._compute(self._get_probability_output(), rows, **options)

    def predict_proba_with_log_scales(
        self, rows: Any, **options: Unpack[PredictOptions]
    ) -> tuple[HostArray, HostArray]:
        """Return host arrays of probabilities, and the log of each row's largest kernel value."""
        function, empty, arguments, *_ = self._get_probability_output()
        output = _Output(
            _append_log_scales(function), np.empty((0, empty.shape[1] + 1)), arguments, np.asarray
        )
        result = self._compute(output, rows, **options)
        return result[:, :-1], result[:, -1]

    def compute_log_scales(self, rows: Any, **options: Unpack[PredictOptions]) -> HostArray:
        """Return the log of each row's largest kernel value, on the host."""
        output = _Output(_get_log_scales, np.empty(0), decode=np.asarray)
        return self._compute(output, rows, **options)

    def decision_function(self, rows: Any, **options: Unpack[PredictOptions]) -> Any:
        """Return F(rows) in the array type of `rows`; for two exclusive classes, F₁ − F₀."""
        n_classes = len(self.head.classes)
        if n_classes == 2 and not isinstance(self.head, MultiLabelHead):
            return self._compute(_Output(_compute_binary_scores, np.empty(0)), rows, **options)
        return self._compute(_Output(_compute_scores, np.empty((0, n_classes))), rows, **options)

    def get_device_model(self, backend: Backend) -> DeviceModel:
        """Return the model's copy on `backend`, which is prepared at first use."""
        with self._lock():
            if backend not in self._device_models:
                self._device_models[backend] = DeviceModel(backend, self.model)
            return self._device_models[backend]

    def select_passes(
        self, backend: Backend, n_rows: int, total_rows: int = 0, needs_log_scales: bool = False
    ) -> list[ApproximatePass]:
        """Return the approximate passes that pay for labelling `n_rows` rows on `backend`."""
        cache = PassCache(self.get_device_model(backend))
        cache = self._pass_caches.setdefault(backend, cache)
        return cache.select_passes(n_rows, total_rows, needs_log_scales)

    def _get_probability_output(self) -> _Output:
        calibrator = self.calibrator
        is_platt = isinstance(calibrator, PlattCalibrator)
        function: Any = compute_platt_probabilities if is_platt else compute_softmax_probabilities
        return _Output(function, np.empty((0, len(self.head.classes))), calibrator.parameters)

    @np.errstate(all="ignore")
    def _compute(
        self,
        output: _Output,
        rows: Any,
        backend: str = "auto",
        device: Device = None,
        verbose: bool = False,
        total_rows: int | None = None,
    ) -> Any:
        """Select a backend, and compute `output` for `rows` on it."""
        if rows.shape[0] == 0:
            result = output.empty.copy()
        else:
            # The whole job decides whether to start a GPU. Later batches find it running.
            n_rows = total_rows if total_rows and not self._device_models else rows.shape[0]
            job = partial(self._compute_on_backend, output, rows, total_rows or 0, verbose)
            result = run_on_backend(job, backend, device, rows, self._count_operations(n_rows))
        return result if output.decode else convert_like(rows, result)

    def _count_operations(self, n_rows: int) -> float:
        if self.model.centres is None:  # The copy to a GPU would take longer than the product.
            return 0.0
        n_centres, n_classes = self.model.coefficients.shape
        return 2.0 * n_rows * n_centres * (self.model.n_features + n_classes + 25)

    def _compute_on_backend(
        self, output: _Output, rows: Any, total_rows: int, verbose: bool, backend: Backend
    ) -> Array:
        runner = BatchRunner(backend, is_resident=find_array_backend(rows) is backend)
        stays_on_device = runner.is_resident and output.decode is None
        results = self._map_batches(output, rows, total_rows, runner, stays_on_device)
        if verbose:
            results = track_rows(results, lambda result: result.shape[0], rows.shape[0])
        if stays_on_device:
            return _assemble_on_device(backend, list(results))
        return _assemble_on_host(output, results, rows.shape[0])

    def _map_batches(
        self,
        output: _Output,
        rows: Any,
        total_rows: int,
        runner: BatchRunner,
        stays_on_device: bool,
    ) -> Iterator[Array]:
        """Return the results of `output.function` for `rows`, in a job of `total_rows`."""
        backend, device_model = runner.backend, self.get_device_model(runner.backend)
        batch_size = device_model.get_batch_size(rows.shape[0])
        _require_finite_early(backend, rows, batch_size)
        batches = runner.read_batches(rows, batch_size)
        function = device_model.make_row_function(
            output.function, device_model.logit_mask, *_upload_arrays(backend, output.arguments)
        )
        if stays_on_device:
            return runner.map_on_device(function, batches)
        passes = []
        if output.function is _select_classes:
            passes = self.select_passes(backend, rows.shape[0], total_rows, output.has_log_scales)
        max_pending = max(batch_size, READ_ELEMENTS // rows.shape[1])
        return run_passes(
            runner, [*passes, function], device_model.get_batch_size, max_pending, batches
        )


def _require_finite_early(backend: Backend, rows: Any, batch_size: int) -> None:
    """Find NaN or infinity before a long job. Each batch is checked again when it is scored.

    Only rows in memory are read twice, and only where the job takes longer than this check.
    """
    if type(rows) is np.ndarray and len(rows) > 4 * batch_size and backend.profile.shares_memory:
        spans = make_slices(len(rows), READ_ELEMENTS // rows.shape[1] + 1)
        list(backend.map(require_finite, (rows[span] for span in spans)))


def _upload_arrays(backend: Backend, arguments: tuple[Any, ...]) -> Iterable[Any]:
    if not any(isinstance(each, np.ndarray) for each in arguments):
        return arguments
    with backend.device_context():
        return [backend.asarray(each) for each in arguments]


def _assemble_on_device(backend: Backend, results: list[Array]) -> Array:
    with backend.device_context():
        return results[0] if len(results) == 1 else backend.xp.concat(results)


def _assemble_on_host(output: _Output, results: Iterable[HostArray], n_rows: int) -> HostArray:
    assembled, start = np.empty((n_rows, *output.empty.shape[1:]), output.empty.dtype), 0
    for result in results:
        assembled[start : start + len(result)] = output.decode(result) if output.decode else result
        start += len(result)
    return assembled


def _select_classes(scores: Array, log_scales: Array, logit_mask: Array, *, xp: Any) -> Array:
    """Return each row's best class index and its log scale, as two float64 columns."""
    best = xp.argmax(scores + logit_mask, axis=1)
    return xp.stack([xp.astype(best, xp.float64), log_scales], axis=1)


def _get_log_scales(scores: Array, log_scales: Array, logit_mask: Array, *, xp: Any) -> Array:
    return log_scales


def _compute_scores(scores: Array, log_scales: Array, logit_mask: Array, *, xp: Any) -> Array:
    return apply_log_scales(scores, log_scales, xp=xp)


def _compute_binary_scores(
    scores: Array, log_scales: Array, logit_mask: Array, *, xp: Any
) -> Array:
    scores = apply_log_scales(scores, log_scales, xp=xp)
    return scores[:, 1] - scores[:, 0]


@cache  # A backend compiles each function object once.
def _append_log_scales(function: Callable[..., Array]) -> Callable[..., Array]:
    def compute(scores: Array, log_scales: Array, *arguments: Any, xp: Any) -> Array:
        result = function(scores, log_scales, *arguments, xp=xp)
        return xp.concat([result, log_scales[:, None]], axis=1)

    return compute
