"""Cross-validated estimates, with tables and plots. Only `plots` loads matplotlib."""

from rawa_accel.evaluation._protocols import evaluate
from rawa_accel.evaluation._results import Evaluation, HeldOut, Metrics, WalkCurves, compute_metrics

__all__ = ["Evaluation", "HeldOut", "Metrics", "WalkCurves", "compute_metrics", "evaluate"]
