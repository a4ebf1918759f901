"""RaWa, the random-walk kernel classifier, on NumPy, CuPy, PyTorch and JAX."""

from typing import TYPE_CHECKING

from rawa_accel._utils import make_lazy_exports

if TYPE_CHECKING:
    from rawa_accel._estimators.classifier import RaWaClassifier
    from rawa_accel._estimators.search import RaWaClassifierCV
    from rawa_accel._estimators.stages import kernel_matrix, regularized_pinv, transition_power
    from rawa_accel.pipeline._persistence import load

__version__ = "0.3.0"
__all__ = [
    "RaWaClassifier",
    "RaWaClassifierCV",
    "kernel_matrix",
    "load",
    "regularized_pinv",
    "transition_power",
]
__getattr__, __dir__ = make_lazy_exports(
    __name__,
    {
        "_estimators.classifier": ["RaWaClassifier"],
        "_estimators.search": ["RaWaClassifierCV"],
        "_estimators.stages": ["kernel_matrix", "regularized_pinv", "transition_power"],
        "pipeline._persistence": ["load"],
    },
)
