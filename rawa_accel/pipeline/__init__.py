"""What `rawa fit` and `rawa predict` do, and the steps before the classifier."""

from typing import TYPE_CHECKING

from rawa_accel._utils import make_lazy_exports

if TYPE_CHECKING:
    from rawa_accel.pipeline._fit import fit_pipeline
    from rawa_accel.pipeline._persistence import save_pipeline
    from rawa_accel.pipeline._predict import predict_table
    from rawa_accel.pipeline._projection import GradientProjection

__all__ = ["GradientProjection", "fit_pipeline", "predict_table", "save_pipeline"]
__getattr__, __dir__ = make_lazy_exports(
    __name__,
    {
        "_fit": ["fit_pipeline"],
        "_predict": ["predict_table"],
        "_projection": ["GradientProjection"],
        "_persistence": ["save_pipeline"],
    },
)
