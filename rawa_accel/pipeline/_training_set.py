"""Reading labelled data and computing its features, to train a model or to test a saved one."""

import os
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rawa_accel._utils.messages import Message
from rawa_accel.io import Dataset, read_dataset, summarize_by_reason
from rawa_accel.pipeline._groups import find_homologues
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._inputs import (
    FeatureExtractor,
    InputOptions,
    configure_saved_featurizer,
    create_featurizer,
    describe_featurizer,
)

if TYPE_CHECKING:
    from rawa_accel.proteins import Featurizer

_ESM_ADVICE = Message(
    "These are the default features, which are quick. For locations, ESM-2 is about 20 points more "
    "accurate: install the esm extra, and add {features='esm'} {n_terminus=30}."
)


def read_training_set(
    data: Any,
    options: InputOptions,
    y: Any = None,
    groups: Any = None,
    saved: BatchPredictor | None = None,
) -> tuple[Dataset, "Featurizer | None"]:
    """Return the labelled rows, and the featurizer if they are sequences (otherwise None).

    Parameters
    ----------
    data : path, list of paths, data frame, array or list of sequences
    options : InputOptions
    y, groups : array-like of shape (n_samples,), default=None
        The labels and groups of data in memory.
    saved : BatchPredictor, default=None
        A model to test. Its schema and featurizer apply, so the features are in its order.
    """
    schema, classes = (saved.schema, saved.classes) if saved else (None, [])
    # The whole input is validated before any feature is computed, which can take hours.
    dataset = read_dataset(data, options.read, y, groups, saved_schema=schema, classes=classes)
    input_name = data if isinstance(data, str | os.PathLike) else "X"
    if dataset.records is None:
        options.reject_sequence_options(input_name)
        return dataset, None
    if saved is None:
        featurizer = create_featurizer(options.features)
        if not (options.features.features or options.features.get_given()):
            dataset = replace(dataset, notes=[*dataset.notes, _ESM_ADVICE])
    elif saved.featurizer is not None:
        featurizer = saved.featurizer
        warnings = configure_saved_featurizer(featurizer, options.features)
        dataset = replace(dataset, warnings=dataset.warnings + warnings)
    else:
        featurizer = _create_matching_featurizer(saved, options, input_name)
    if options.read.homology and dataset.groups is None:
        homologues = find_homologues(dataset.records or [], options.features.verbose)
        dataset = replace(dataset, groups=homologues, has_homology_groups=True)
    return _add_features(dataset, featurizer), featurizer


def _create_matching_featurizer(
    saved: BatchPredictor, options: InputOptions, input_name: object
) -> "Featurizer":
    """Return the featurizer that `options` name, if it gives the columns of a table model."""
    featurizer = create_featurizer(options.features)
    if featurizer.get_feature_names_out().tolist() != list(saved.schema.feature_names or ()):
        raise ValueError(
            f"{input_name} holds sequences, but the model was fitted on a table with other "
            "features. Compute the same ones with `rawa features`, and give that table."
        )
    return featurizer


def _add_features(dataset: Dataset, featurizer: "Featurizer") -> Dataset:
    records = dataset.records or []
    block = FeatureExtractor(featurizer).extract(records).block
    assert block is not None  # A training set has usable records.
    featurizer._check_notes(Counter(block.notes))
    warnings = [f"{text}." for text in summarize_by_reason(records, block.notes)]
    return replace(
        dataset,
        features=block.features,
        contents=f"{dataset.contents}; {describe_featurizer(featurizer)}",
        warnings=dataset.warnings + warnings,
    )
