"""Label propagation by the lazy random walk: S ← α·S + (1 − α)·K·W·D⁻¹·S, starting from Y."""

from typing import Any, NamedTuple

from rawa_accel._backends.base import Backend
from rawa_accel._core.config import FitConfig
from rawa_accel._core.operator import KernelOperator
from rawa_accel._utils.arrays import Array, HostArray, LinearMap, all_true
from rawa_accel._utils.progress import track_progress


class NonPositiveDegreeError(ValueError):
    """A row of a precomputed kernel has no positive sum."""


class PropagatedLabels(NamedTuple):
    """S = kept + K·moved, both (n, class_count). `moved` is None if there is no step."""

    kept: Array
    moved: Array | None = None

    def assemble(self, operator: KernelOperator) -> Array:
        """Return S, for the kernel `operator` K."""
        return self.kept if self.moved is None else self.kept + operator.multiply(self.moved)


def propagate_labels(
    operator: KernelOperator, labels: HostArray, weights: HostArray, config: FitConfig
) -> PropagatedLabels:
    """Return S on the device, for `labels` Y (n, class_count) and the row `weights` (n,).

    The product of the last step is left to the caller, who may not need it.
    """
    backend, xp = operator.backend, operator.backend.xp
    state = PropagatedLabels(backend.asarray(labels))
    if not config.propagates:
        return state
    scales = _compute_scales(backend, operator.multiply, backend.asarray(weights[:, None]))
    for _ in track_progress(range(config.steps), "Walking", config.verbose):
        parts = backend.compile(_split_step)(
            state.assemble(operator), scales, config.laziness, xp=xp
        )
        state = PropagatedLabels(*parts)
    return state


def build_transition(backend: Backend, multiply: LinearMap, weights: Array) -> LinearMap:
    """Return the multiplication by K·W·D⁻¹, where `multiply` applies K and D holds K·weights.

    Each column of `weights` (n, graph_count) defines a graph, without the nodes of weight 0. The
    result takes the labels of all graphs side by side, as (n, graph_count·class_count).
    """
    scales = _compute_scales(backend, multiply, weights)
    return lambda state: multiply(backend.compile(_scale_labels)(state, scales, xp=backend.xp))


def _compute_scales(backend: Backend, multiply: LinearMap, weights: Array) -> Array:
    """Return the diagonal of W·D⁻¹ for each graph, of shape (n, graph_count, 1)."""
    divide = backend.compile(_divide_by_degrees)
    scales, are_positive = divide(weights, multiply(weights), xp=backend.xp)
    require_positive_degrees(are_positive)
    return scales


def require_positive_degrees(are_positive: Array) -> None:
    """Raise `NonPositiveDegreeError` unless the scalar `are_positive` is true."""
    if not bool(are_positive):
        raise NonPositiveDegreeError(
            "The kernel matrix has a row whose sum is not positive, so it defines no random walk. "
            "Use steps=0, or a kernel whose values are positive."
        )


def _divide_by_degrees(weights: Array, degrees: Array, *, xp: Any) -> tuple[Array, Array]:
    degrees = xp.where(weights > 0, degrees, 1.0)
    return (weights / degrees)[:, :, None], all_true(xp, degrees > 0)


def _scale_labels(state: Array, scales: Array, *, xp: Any) -> Array:
    return xp.reshape(xp.reshape(state, (*scales.shape[:2], -1)) * scales, state.shape)


def _split_step(state: Array, scales: Array, laziness: float, *, xp: Any) -> tuple[Array, Array]:
    return laziness * state, (1 - laziness) * _scale_labels(state, scales, xp=xp)
