"""Cheaper models whose scores approximate a fitted model's, each with a unit for its error."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.linalg

from rawa_accel._backends.base import Backend, KernelSpec, MatmulPrecision
from rawa_accel._core.inference.model import KernelScorer, Scores
from rawa_accel._core.inference.precision import ScaledScores
from rawa_accel._core.kernel import compute_squared_norms
from rawa_accel._utils.arrays import Array, HostArray

_FEATURES_PER_DIRECTION = 3
_MIN_FEATURES, _MIN_CENTRES = 384, 5000
_SAMPLE_SIZE, _N_LANDMARKS, _SUBSPACE_ITERATIONS = 2048, 128, 2
# Nyström features times classes. The sum over the centres costs as much as this many queries.
_CORRECTION_COLUMNS = 180
_MIN_NYSTROM_FEATURES, _MAX_NYSTROM_FEATURES = 4, 48
# With a larger mean ‖r‖², in squared kernel widths, the first-order term is too inaccurate.
_MAX_RESIDUAL = 0.25
_MIN_CLOSENESS = 1 / 3
_SPEC = KernelSpec(root=False, direct=False)
# Pairs of a number of candidate landmarks, and the residual variance at which pivoting stops. The
# first is a quick test of the kernel's rank.
_PIVOTING_ROUNDS = (128, 1e-2), (768, 5e-4)
# If more of the candidates are needed, new rows would mostly lie outside their span.
_MAX_LANDMARK_FRACTION = 0.7
# This covers the float32 rounding of a residual variance.
_MIN_RESIDUAL_VARIANCE = 5e-5


@dataclass(frozen=True)
class _Basis:
    """The principal directions and the Nyström features, on a device."""

    backend: Backend
    directions: Array
    """Orthonormal columns, of shape (n_features, n_directions)."""
    landmarks: Array
    """Projected points, of shape (n_landmarks, n_directions + 2)."""
    whitening: Array
    """φ(x) = k̃(x, landmarks)·whitening."""

    def project(self, points: Array, is_query: bool) -> tuple[Array, Array, Array]:
        """Return the points between which the RBF kernel is k̃, their ‖r‖, and their φ."""
        backend = self.backend
        projected, residuals = backend.compile(_project_points)(
            points, self.directions, xp=backend.xp, is_query=is_query
        )
        features = backend.compute_kernel_block(projected, self.landmarks, _SPEC) @ self.whitening
        return projected, residuals, features


@dataclass(frozen=True)
class ProjectedModel:
    """An RBF model on the leading principal directions of its centres, for wide data.

    Write a point as p + r, where p is its projection and r the residual. Then

        k(q, z) = k̃(q, z)·exp(2 r_q·r_z) ≈ k̃(q, z) + 2 (φ(q)·φ(z)) (r_q·r_z),

    where k̃ = exp(−‖p_q − p_z‖² − ‖r_q‖² − ‖r_z‖²), and φ holds a few Nyström features of k̃. The
    first term needs only the projections. The second is linear in z's share, so it is summed over
    the centres once, and it removes about half of the first term's error.
    """

    scorer: KernelScorer
    basis: _Basis
    shards: list[Any]
    """The projected centres with their coefficients, and a last column for the error's variance."""
    correction: Array
    """2 Σ r_z ⊗ φ(z) ⊗ c_z, of shape (n_features, n_nystrom_features·n_classes)."""

    @classmethod
    def build(cls, scorer: KernelScorer) -> Self | None:
        """Project the model, or return None if its shape or its data do not suit that."""
        backend, xp = scorer.backend, scorer.backend.xp
        if (basis := _fit_basis(scorer)) is None:
            return None

        def project_shard(span: slice) -> tuple[Any, Array]:
            points = scorer.scale_centres(span, xp.float32)
            values = backend.asarray(scorer.values[span], xp.float32)
            projected, residuals, features = basis.project(points, is_query=False)
            variances = xp.vecdot(values, values) * residuals**2
            columns = xp.concat([values, variances[:, None]], axis=1)
            products = xp.reshape(features[:, :, None] * values[:, None, :], (points.shape[0], -1))
            return backend.pack_sorted_model(projected, columns), points.T @ products

        shards, sums = zip(*backend.map(project_shard, scorer.spans), strict=True)
        total: Array = 2 * sum(sums)
        return cls(
            scorer, basis, list(shards), total - basis.directions @ (basis.directions.T @ total)
        )

    def score_points(self, points: Array) -> tuple[Scores, Array]:
        """Return the scores of float32 `points`, and for each the unit of its error in F."""
        backend = self.scorer.backend
        with backend.solver_context():  # Batches run in parallel, so BLAS must not.
            projected, residuals, features = self.basis.project(points, is_query=True)
            linear = points @ self.correction
            sums, log_scales = self.scorer.multiply_shards(projected, self.shards)
        scores, units = backend.compile(_apply_correction)(
            sums, log_scales, residuals, features, linear, xp=backend.xp
        )
        return (scores, log_scales), units


def sample_centres(scorer: KernelScorer, size: int, seed: int) -> HostArray:
    """Return the indices of centres drawn in proportion to ‖c‖², their share of the error."""
    weights = compute_squared_norms(scorer.values)
    return np.random.default_rng(seed).choice(len(weights), size, p=weights / weights.sum())


def _fit_basis(scorer: KernelScorer) -> _Basis | None:
    backend, (n_centres, n_features) = scorer.backend, scorer.centres.shape
    n_nystrom = min(_MAX_NYSTROM_FEATURES, _CORRECTION_COLUMNS // scorer.values.shape[1])
    if n_features < _MIN_FEATURES or n_centres < _MIN_CENTRES or n_nystrom < _MIN_NYSTROM_FEATURES:
        return None
    if scorer.regions[0].mode.spec.direct:  # Another kernel, or one that is too narrow.
        return None
    indices = sample_centres(scorer, _SAMPLE_SIZE + _N_LANDMARKS, seed=0)
    sample = backend.to_numpy(scorer.scale_centres(indices, backend.xp.float32))
    n_directions = min(n_features // _FEATURES_PER_DIRECTION, _SAMPLE_SIZE // 2)
    directions = _find_directions(sample[_N_LANDMARKS:], n_directions)
    landmarks, residuals = _project_points(sample[:_N_LANDMARKS], directions, xp=np, is_query=False)
    if np.mean(residuals**2) > _MAX_RESIDUAL:
        return None
    landmarks[:, :2] = 0
    norms = compute_squared_norms(landmarks)
    gram = np.exp(2.0 * landmarks @ landmarks.T - norms - norms[:, None])
    values, vectors = np.linalg.eigh(gram.astype(np.float64))
    whitening = vectors[:, -n_nystrom:] / np.sqrt(np.maximum(values[-n_nystrom:], 1e-4))
    arrays = (
        backend.asarray(each, backend.xp.float32) for each in (directions, landmarks, whitening)
    )
    return _Basis(backend, *arrays)


def _find_directions(sample: HostArray, n_directions: int) -> HostArray:
    """Return an orthonormal basis near the leading principal subspace, by subspace iteration."""
    covariance, directions = sample.T @ sample, sample[:n_directions].T
    for _ in range(_SUBSPACE_ITERATIONS):
        directions = np.linalg.qr(covariance @ directions)[0]
    return directions


def _project_points(
    points: Array, directions: Array, *, xp: Any, is_query: bool
) -> tuple[Array, Array]:
    """Return the projections, with ‖r‖ on one of two leading axes, and ‖r‖."""
    projected = points @ directions
    squares = xp.vecdot(points, points) - xp.vecdot(projected, projected)
    residuals = xp.sqrt(xp.maximum(squares, 1e-6))
    axes = [residuals[:, None], xp.zeros_like(residuals[:, None])]
    return xp.concat([*(axes[::-1] if is_query else axes), projected], axis=1), residuals


def _apply_correction(
    sums: Array, log_scales: Array, residuals: Array, features: Array, linear: Array, *, xp: Any
) -> tuple[Array, Array]:
    """Return the corrected scores and the units of their errors, both over exp(`log_scales`)."""
    linear = xp.reshape(linear, (*features.shape, -1))
    correction = xp.astype(xp.sum(linear * features[:, :, None], axis=1), xp.float64)
    scores = sums[:, :-1] + correction * xp.exp(-log_scales)[:, None]
    # The residuals of close rows are correlated. This is 1/2 for a row that equals a centre.
    closeness = xp.maximum(residuals**2 / -log_scales, _MIN_CLOSENESS)
    return scores, residuals * closeness * xp.sqrt(sums[:, -1])


@dataclass(frozen=True)
class InterpolatedModel:
    """The interpolant of F at a few landmarks, for a kernel matrix of low numerical rank.

    Its error at q is at most P(q)·‖F‖, in the norm of the kernel's Hilbert space. P(q)² is the
    variance of k(q, ·) outside the landmarks' span, so a row that they do not cover is ambiguous.
    """

    scorer: KernelScorer
    spec: KernelSpec
    landmarks: Array
    """Points, of shape (n_landmarks, n_features)."""
    whitening: Array
    """L⁻ᵀ, where L·Lᵀ is the landmarks' kernel matrix."""
    values: Array
    """L⁻¹·F(landmarks), of shape (n_landmarks, n_classes)."""

    @classmethod
    def build(cls, scorer: KernelScorer) -> Self | None:
        """Interpolate the model, or return None if that needs too many landmarks."""
        backend, xp = scorer.backend, scorer.backend.xp
        spec = scorer.regions[0].mode.spec._replace(direct=True, dots=MatmulPrecision.FULL)
        for n_candidates, tolerance in _PIVOTING_ROUNDS:
            indices, factor = _select_landmarks(scorer, spec.root, n_candidates, tolerance)
            if len(indices) > _MAX_LANDMARK_FRACTION * n_candidates:
                return None
        inverse = np.tril(scipy.linalg.lapack.dtrtri(factor, lower=True)[0])
        scores, log_scales = score_centres(scorer, indices)
        values = inverse @ (scores * np.exp(log_scales)[:, None])
        arrays = (backend.asarray(each, xp.float32) for each in (inverse.T, values))
        return cls(scorer, spec, scorer.scale_centres(indices, xp.float32), *arrays)

    def score_points(self, points: Array) -> tuple[Scores, Array]:
        """Return the scores of float32 `points`, with log scales of 0, and P for each."""
        backend = self.scorer.backend
        with backend.solver_context():  # Batches run in parallel, so BLAS must not.
            block = backend.compute_kernel_block(points, self.landmarks, self.spec)
            return backend.compile(_interpolate)(block, self.whitening, self.values, xp=backend.xp)


def _select_landmarks(
    scorer: KernelScorer, root: bool, n_candidates: int, tolerance: float
) -> tuple[HostArray, HostArray]:
    """Return the pivots of a Cholesky factorisation on some centres, and their lower factor."""
    n_centres = len(scorer.centres)
    candidates = np.random.default_rng(0).choice(n_centres, min(n_centres, n_candidates), False)
    points = scorer.kernel.center_and_scale(scorer.centres[candidates])
    matrix = Backend(np).compute_kernel_block(points, points, KernelSpec(root, direct=root))
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        matrix.T, tolerance, lower=True, overwrite_a=True
    )
    return candidates[pivots[:rank] - 1], factor[:rank, :rank]


def _interpolate(block: Array, whitening: Array, values: Array, *, xp: Any) -> tuple[Scores, Array]:
    features = block @ whitening
    variances = xp.maximum(1 - xp.vecdot(features, features), 0.0) + _MIN_RESIDUAL_VARIANCE
    scores = xp.astype(features @ values, xp.float64)
    return (scores, xp.zeros_like(scores[:, 0])), xp.sqrt(variances)


def score_centres(scorer: KernelScorer, indices: HostArray) -> ScaledScores:
    """Return the model's own scores at the centres with these `indices`."""
    backend = scorer.backend

    def score_part(part: HostArray) -> list[HostArray]:
        scores = scorer.score_rows(backend.asarray(scorer.centres[part]))
        return [backend.to_numpy(each) for each in scores]

    parts = backend.map(score_part, np.array_split(indices, min(2, len(indices))))
    return ScaledScores(*map(np.concatenate, zip(*parts, strict=True)))
