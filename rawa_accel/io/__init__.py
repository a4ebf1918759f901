"""Reading and writing users' files. A training set of any format becomes a `Dataset`.

`_formats` opens an input as a `Table` or as sequence records, and `_roles` gives each column its
role. `_features` and `_labels` convert the cells. `_dataset` assembles a training set, and
`_batches` streams the rows to predict. The names that `__all__` omits are for this library's
other packages.
"""

from typing import TYPE_CHECKING

from rawa_accel._utils import make_lazy_exports

if TYPE_CHECKING:
    from rawa_accel._model_file.schema import UNKNOWN_CATEGORY as UNKNOWN_CATEGORY
    from rawa_accel._model_file.schema import TableSchema
    from rawa_accel.io._batches import encode_features as encode_features
    from rawa_accel.io._batches import read_batches as read_batches
    from rawa_accel.io._dataset import read_dataset as read_dataset
    from rawa_accel.io._dataset import read_labelled_sequences as read_labelled_sequences
    from rawa_accel.io._dataset import read_table
    from rawa_accel.io._formats import check_sequence_file as check_sequence_file
    from rawa_accel.io._formats import is_sequence_file as is_sequence_file
    from rawa_accel.io._formats import read_sequences as read_sequences
    from rawa_accel.io._labels import summarize_by_reason as summarize_by_reason
    from rawa_accel.io._labels.sources import read_clusters as read_clusters
    from rawa_accel.io._options import ReadOptions, TableError
    from rawa_accel.io._records import Batch as Batch
    from rawa_accel.io._records import Dataset
    from rawa_accel.io._records import SequenceRecord as SequenceRecord
    from rawa_accel.io._table import HOMOLOGY_GROUP as HOMOLOGY_GROUP
    from rawa_accel.io._writers import OUTPUT_FORMATS as OUTPUT_FORMATS
    from rawa_accel.io._writers import build_frame as build_frame
    from rawa_accel.io._writers import check_model_output as check_model_output
    from rawa_accel.io._writers import check_output as check_output
    from rawa_accel.io._writers import check_table_output as check_table_output
    from rawa_accel.io._writers import write_table as write_table

__all__ = ["Dataset", "ReadOptions", "TableError", "TableSchema", "read_table"]
__getattr__, __dir__ = make_lazy_exports(
    __name__,
    {
        "_batches": ["encode_features", "read_batches"],
        "_dataset": ["read_dataset", "read_labelled_sequences", "read_table"],
        "_features": ["UNKNOWN_CATEGORY"],
        "_formats": ["check_sequence_file", "is_sequence_file", "read_sequences"],
        "_labels": ["summarize_by_reason"],
        "_labels.sources": ["read_clusters"],
        "_options": ["ReadOptions", "TableError"],
        "_records": ["Batch", "Dataset", "SequenceRecord", "TableSchema"],
        "_table": ["HOMOLOGY_GROUP"],
        "_writers": [
            *("OUTPUT_FORMATS", "build_frame", "write_table"),
            *("check_model_output", "check_output", "check_table_output"),
        ],
    },
)
