"""Protein features and pretrained models. torch and transformers load only when `ESM` runs."""

from typing import TYPE_CHECKING

from rawa_accel._utils import make_lazy_exports
from rawa_accel.proteins._sequences import Protein

if TYPE_CHECKING:
    from rawa_accel.proteins._esm.featurizer import ESM
    from rawa_accel.proteins._features.pseaac import PseAAC
    from rawa_accel.proteins._features.pssm import PaperFeatures, PSSMMean
    from rawa_accel.proteins._homology import homology_groups
    from rawa_accel.proteins._pretrained import load_ready_model

__all__ = [
    "ESM",
    "PSSMMean",
    "PaperFeatures",
    "Protein",
    "PseAAC",
    "homology_groups",
    "load_ready_model",
]
# The names outside `__all__` are for the inference path, which needs them only for sequences.
__getattr__, __dir__ = make_lazy_exports(
    __name__,
    {
        "_esm.featurizer": ["ESM"],
        "_features.base": ["Extractor", "FeatureBlock", "Featurizer", "featurizer_from_record"],
        "_features.pseaac": ["PseAAC"],
        "_features.psiblast": ["list_database_files"],
        "_features.pssm": ["PSSMMean", "PaperFeatures"],
        "_homology": ["homology_groups"],
        "_organisms": ["ORGANISM_CHOICES", "OrganismDecision", "OrganismResolver"],
        "_pretrained": ["load_ready_model"],
        "_sequences": ["ANOMALY_NOTES"],
        "_signals": ["build_residue_table", "describe_signals"],
    },
)
