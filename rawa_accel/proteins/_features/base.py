"""The base class of the featurizers: input checks, scikit-learn's API and the model file."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

import rawa_accel.proteins
from rawa_accel._backends import Device
from rawa_accel._model_file import FeaturesRecord, require_exact_type
from rawa_accel._model_file.features import SAVED_PARAMETERS
from rawa_accel._utils.arrays import HostArray, is_dask
from rawa_accel.proteins._sequences import Protein, convert_to_proteins

Source = dict[str, Any]
"""The database or the weights behind some features. Its "digest" identifies them."""


@dataclass(frozen=True)
class FeatureBlock:
    """The features of some proteins, and what was found while computing them."""

    features: HostArray
    notes: list[str]
    """For each protein, a reason to doubt its features, or ""."""
    is_anomalous: HostArray
    """Whether each sequence looks shuffled, random or fragmentary."""
    residue_weights: list[HostArray] | None = None
    """With attention pooling, the weight of each residue. It is NaN for one that was not read."""

    @classmethod
    def from_features(cls, features: HostArray, notes: list[str] | None = None) -> Self:
        """Build a block in which no sequence is anomalous."""
        return cls(features, notes or [""] * len(features), np.zeros(len(features), bool))


Extractor = Callable[[list[Protein]], FeatureBlock]
"""Computes the features of normalized, valid proteins."""


class Featurizer(TransformerMixin, BaseEstimator):
    """The base class of the sequence transformers. `transform` also works without `fit`.

    `fit` records the source of the features in `source_`, and `transform` then refuses another.
    """

    source_: Source | None

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Record the source of the features. `X` and `y` are not used."""
        self.source_ = self._identify_source()
        return self

    def transform(self, X: Any) -> Any:
        """Compute the features, of shape (n_sequences, n_features).

        `X` is a list, array or Series of strings, `Protein`s or Biopython records. A Series' index
        gives the ids of its strings. Case, white space, gaps and a final "*" are ignored. A
        Dask series, array or bag gives a lazy result. A warning counts each kind of `notes`.
        """
        if is_dask(X):
            from rawa_accel._estimators.distributed import featurise_lazily

            return featurise_lazily(self, X, len(self.get_feature_names_out()))
        proteins = convert_to_proteins(X)
        block = self._open_extractor()(proteins)
        note_counts = Counter(block.notes)
        self._check_notes(note_counts)
        for note, count in note_counts.items():
            if note:
                warnings.warn(f"{count:,} of {len(proteins):,} sequences: {note}.", stacklevel=3)
        return block.features

    def notes(self, X: Any) -> HostArray:
        """Return, for each sequence, a reason to doubt its features or its prediction, or ""."""
        return np.array(self._open_extractor()(convert_to_proteins(X)).notes, object)

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """Return the column names. They differ between databases and between models' weights."""
        return np.array(self._list_feature_names(self._get_source()), object)

    def _get_source(self) -> Source | None:
        return self.source_ if hasattr(self, "source_") else self._identify_source()

    def _identify_source(self) -> Source | None:
        return None

    def _list_feature_names(self, source: Source | None) -> list[str]:
        raise NotImplementedError

    def _open_extractor(self) -> Extractor:
        """Open and check the source, once for all the blocks of a stream."""
        raise NotImplementedError

    def _check_notes(self, note_counts: Counter[str]) -> None:
        """Raise if the counts of a whole input's notes, "" included, show a wrong source."""

    def _fit_anomaly_detector(self, sequences: list[str], features: HostArray) -> None:
        """Learn to flag anomalous sequences from the training set and its features."""

    def _to_record(self) -> FeaturesRecord:
        require_exact_type(self, *(getattr(rawa_accel.proteins, name) for name in SAVED_PARAMETERS))
        kind = type(self).__name__
        parameters = {
            name: os.path.abspath(value) if isinstance(value, os.PathLike) else value
            for name, value in self._get_params_with_paths().items()
            if name in SAVED_PARAMETERS[kind]
        }
        return FeaturesRecord(kind=kind, parameters=parameters, source=self._get_source())

    @classmethod
    def _from_record(cls, record: FeaturesRecord, device: Device) -> Self:
        featurizer = cls(**record.parameters)
        featurizer.source_ = record.source
        return featurizer

    def _get_params_with_paths(self) -> dict[str, Any]:
        """Return the parameters, with a `Path` for each that names something on disk."""
        return self.get_params()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        return tags


def featurizer_from_record(record: FeaturesRecord, device: Device) -> Featurizer:
    """Build the fitted featurizer that a model file describes."""
    return getattr(rawa_accel.proteins, record.kind)._from_record(record, device)


def get_source_tag(source: Source | None) -> str:
    """Return the part of a column name that keeps different sources' tables apart."""
    return "" if source is None else f"_{source['digest'][:8]}"
