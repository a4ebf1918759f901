"""The model file: its archive, and a validated record for each kind of step.

Nothing here imports scikit-learn, which takes longer to import than most predictions take to run.
"""

from rawa_accel._model_file.archive import is_model_file
from rawa_accel._model_file.classifiers import ClassifierRecord, SearchRecord, TrainingMetadata
from rawa_accel._model_file.features import FeaturesRecord
from rawa_accel._model_file.fields import ModelFileError, UnsavableError, require_exact_type
from rawa_accel._model_file.saved_model import Record, SavedModel, Step, read_model, write_model
from rawa_accel._model_file.transformers import (
    ColumnScalerRecord,
    ColumnsRecord,
    EncoderRecord,
    ProjectionRecord,
    ScalerRecord,
)
