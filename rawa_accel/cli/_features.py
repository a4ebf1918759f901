"""`rawa features`: the features of sequences as a table, with their labels and groups."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from rawa_accel.cli._console import print_note, print_row_count, print_warning
from rawa_accel.cli._paths import resolve_output
from rawa_accel.io import (
    HOMOLOGY_GROUP,
    SequenceRecord,
    read_clusters,
    read_labelled_sequences,
    summarize_by_reason,
    write_table,
)
from rawa_accel.pipeline._groups import find_homologues
from rawa_accel.pipeline._inputs import (
    FeatureExtractor,
    InputOptions,
    create_featurizer,
    describe_featurizer,
)


def run_features(options: Namespace) -> None:
    """Compute the features of the input's sequences, and write them as a table."""
    inputs, output = InputOptions.from_mapping(vars(options)), None
    if options.output:
        suffix = f".features.{options.format or 'csv'}"
        output = resolve_output(options.output, options.data, suffix)
    blocks = _build_blocks(options.data, inputs)
    row_count = write_table(output, blocks, [options.data, *inputs.list_files()], options.format)
    if output:
        print_row_count(row_count, output)


def _build_blocks(path: Path, inputs: InputOptions) -> Iterator[dict[str, Any]]:
    """Yield the table's columns, for a batch of records at a time."""
    read = inputs.read
    records, labels = read_labelled_sequences(path, read)
    is_labelled = bool(read.labels or read.label or read.title_label or labels.has_labels)
    label_errors = labels.list_errors() if is_labelled else {}
    errors = [label_errors.get(row, record.error) for row, record in enumerate(records)]
    action = "Left out" if read.drop_unusable else "Left cells empty for"
    warnings = [f"{action} {text}." for text in summarize_by_reason(records, errors)]
    is_kept = [not (read.drop_unusable and error) for error in errors]
    if not any(is_kept):
        raise ValueError(f"{path} has no usable record. {' '.join(warnings)}")
    featurizer = create_featurizer(inputs.features)
    origin = f"label: {labels.origin}" if is_labelled else "no labels"
    print_note(f"Read {len(errors):,} sequences; {origin}; {describe_featurizer(featurizer)}.")
    for note in labels.notes:
        print_note(note)
    for warning in warnings + (labels.warnings if is_labelled else []):
        print_warning(warning)
    annotations = {
        "label": labels.list_cells() if is_labelled else [],
        HOMOLOGY_GROUP: _get_groups(records, labels.groups, inputs),
        "set": list(labels.splits) if labels.splits is not None and any(labels.splits) else [],
    }
    columns = {name: list(compress(cells, is_kept)) for name, cells in annotations.items() if cells}
    yield from _add_features(list(compress(records, is_kept)), columns, featurizer)


def _add_features(
    records: list[Any], columns: dict[str, list[str]], featurizer: Any
) -> Iterator[dict[str, Any]]:
    """Yield blocks of each record's id, features and note, followed by its cells in `columns`."""
    names, start = featurizer.get_feature_names_out(), 0
    for sequences in FeatureExtractor(featurizer).extract_batches(records, print_warning):
        batch = sequences.batch
        features = np.full((len(batch.ids), len(names)), np.nan)
        features[batch.usable] = batch.features
        block = {"id": batch.ids, **dict(zip(names, features.T, strict=True)), "note": batch.notes}
        end = start + len(features)
        yield block | {name: cells[start:end] for name, cells in columns.items()}
        start = end


def _get_groups(records: list[SequenceRecord], given: Any, inputs: InputOptions) -> list[str]:
    """Return the user's groups, or else those of homologues. An unusable record has none."""
    if given is not None or not (inputs.read.homology or inputs.read.clusters):
        return [] if given is None else list(given)
    usable = [record for record in records if not record.error]
    if inputs.read.clusters:
        groups = iter(read_clusters([record.id for record in usable], inputs.read))
    else:
        # As text, no program takes them for a feature. Padded, they sort into the same folds.
        width = len(str(len(usable)))
        numbers = find_homologues(usable, inputs.features.verbose)
        groups = (f"h{number + 1:0{width}}" for number in numbers)
    return ["" if record.error else next(groups) for record in records]
