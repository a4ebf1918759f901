"""The columns of the prediction table: labels, probabilities, notes and what the options add."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from rawa_accel import proteins
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import check_integer, check_real
from rawa_accel._utils.messages import make_error
from rawa_accel.io import Batch
from rawa_accel.pipeline._inference import BatchPredictor, Prediction
from rawa_accel.pipeline._inputs import SequenceBatch
from rawa_accel.pipeline._labels import build_label_column
from rawa_accel.pipeline._metadata import NeighborColumns

if TYPE_CHECKING:
    from rawa_accel.proteins import OrganismDecision

FAR_NOTE = "far from all training rows"
NO_LIKELY_LABEL_NOTE = "no label is likely"
UNRELIABLE_NOTE = "confidence is not reliable"
_MAX_NEIGHBOURS = 100


@dataclass(frozen=True)
class OutputOptions:
    """What the prediction table holds. `predict_table` describes the fields."""

    min_confidence: float = 0.0
    neighbours: int = 0
    top_k: int | None = None
    keep_columns: Sequence[str] = ()
    organism: str | None = None
    residue_weights: bool = False

    def __post_init__(self) -> None:
        check_real("min_confidence", self.min_confidence, 0, 1)
        check_integer("neighbours", self.neighbours, 0, _MAX_NEIGHBOURS)
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 0)

    @property
    def labels_only(self) -> bool:
        """Whether the table needs no probability."""
        return self.top_k == 0 and not self.min_confidence


@dataclass
class RecordCounts:
    """The numbers of records in each state, for the summary of an input."""

    total: int = 0
    unusable: int = 0
    """Records with no label because they are invalid, or of the wrong kingdom."""
    withheld: int = 0
    """Records with no label because of `min_confidence`."""
    far: int = 0
    by_class: Counter[str] = field(default_factory=Counter)

    def add(self, other: "RecordCounts") -> None:
        """Add the counts of `other` to these."""
        self.total += other.total
        self.unusable += other.unusable
        self.withheld += other.withheld
        self.far += other.far
        self.by_class.update(other.by_class)


@dataclass(frozen=True)
class OutputBlock:
    """Consecutive rows of the prediction table."""

    columns: dict[str, Any]
    counts: RecordCounts
    organism: str | None = None
    residue_columns: dict[str, Any] | None = None
    """The residue weights of these records, if they were requested."""


class ColumnBuilder:
    """Turn batches of features into `OutputBlock`s. Threads may share one."""

    def __init__(
        self, model: BatchPredictor, options: OutputOptions, warn: Callable[[str], object]
    ) -> None:
        self._model, self._options = model, options
        self._classes = pl.Series(model.classes, dtype=pl.String)
        record = model.features_record
        if options.residue_weights and (record is None or record.attention is None):
            template = "{residue_weights} needs a model with attention pooling; this one has none."
            raise make_error(ValueError, template)
        self._neighbors = None
        if options.neighbours:
            self._neighbors = NeighborColumns(model.classifier, self._classes, options.neighbours)
            if model.classifier.parameters["n_landmarks"] is not None:
                count = len(model.classifier.coefficients)
                warn(f"The neighbours are the nearest of the model's {count:,} landmarks.")

    def build_for_table(
        self,
        batch: Batch,
        decision: "OrganismDecision | None",
        file_name: str | None,
        total_rows: int | None,
    ) -> OutputBlock:
        """Return the block for a batch of a table, whose features are overwritten.

        `decision` is the organism decision of a sequence model, and otherwise None.
        """
        block = self._build(batch, decision, file_name, total_rows)
        if self._model.featurizer is not None:  # All inputs of a model get the same columns.
            empty = [""] * len(batch.ids)
            block.columns.update(description=empty, signals=empty)
        _add_kept_columns(block.columns, batch.kept_columns)
        return block

    def build_for_sequences(
        self, sequences: SequenceBatch, decision: "OrganismDecision", file_name: str | None
    ) -> OutputBlock:
        """Return the block for a batch of sequences, with their descriptions and signals."""
        records, usable = sequences.records, sequences.usable_records
        block = self._build(sequences.batch, decision, file_name, None)
        residues = [record.sequence for record in usable]
        weights = sequences.block.residue_weights if sequences.block else []
        signals = proteins.describe_signals(residues, weights, self._model.kingdom)
        block.columns["description"] = [record.description for record in records]
        block.columns["signals"] = _expand_column(
            pl.Series(signals, dtype=pl.String), sequences.batch.usable
        )
        kept = {name: [each.kept_cells[name] for each in records] for name in records[0].kept_cells}
        _add_kept_columns(block.columns, kept)
        if not (self._options.residue_weights and usable):
            return block
        table = proteins.build_residue_table([record.id for record in usable], residues, weights)
        if file_name is not None:
            table["file"] = pl.repeat(file_name, len(table["id"]), eager=True)
        return replace(block, residue_columns=table)

    def _build(
        self,
        batch: Batch,
        decision: "OrganismDecision | None",
        file_name: str | None,
        total_rows: int | None,
    ) -> OutputBlock:
        model, options = self._model, self._options
        prediction = model.predict_features(
            batch.features,
            overwrite=decision is None,
            labels_only=options.labels_only and decision is None,
            total_rows=total_rows,
        )
        notes = [_build_note(FAR_NOTE, prediction.is_far)]
        is_rejected = np.zeros(len(batch.features), bool)
        if decision is not None and len(batch.features):
            result = decision.apply(batch.features, prediction.probabilities, model.is_multilabel)
            prediction = model.replace_probabilities(prediction, result.probabilities)
            notes.append(pl.Series(result.notes, dtype=pl.String))
            is_rejected = result.is_rejected
        if model.is_multilabel:
            notes.append(_build_note(NO_LIKELY_LABEL_NOTE, ~prediction.labels.any(axis=1)))
        is_withheld, confidence_notes = self._apply_min_confidence(batch, prediction)
        has_label = ~(is_rejected | is_withheld)

        columns = self._build_main_columns(prediction, has_label, notes + confidence_notes)
        top_columns = self._build_top_columns(prediction.probabilities)
        columns = {name: _expand_column(each, batch.usable) for name, each in columns.items()}
        if batch.notes is not None:
            columns["note"] = _join_notes(pl.Series(batch.notes, dtype=pl.String), columns["note"])
        if file_name is not None:
            columns["file"] = pl.repeat(file_name, len(batch.ids), eager=True)
        columns |= {name: _expand_column(each, batch.usable) for name, each in top_columns.items()}
        counts = RecordCounts(
            total=len(batch.ids),
            unusable=len(batch.ids) - int(np.count_nonzero(~is_rejected)),
            withheld=int(np.count_nonzero(is_withheld & ~is_rejected)),
            far=int(np.count_nonzero(prediction.is_far)),
            by_class=self._count_labels(prediction.labels[has_label]),
        )
        organism = decision.group if decision else None
        return OutputBlock({"id": batch.ids, **columns}, counts, organism)

    def _apply_min_confidence(
        self, batch: Batch, prediction: Prediction
    ) -> tuple[HostArray, list[pl.Series]]:
        """Return whether each usable row's label is withheld, and the notes that say why."""
        minimum = self._options.min_confidence
        if not minimum:
            return np.zeros(len(prediction.labels), bool), []
        is_low = prediction.confidence < minimum
        # The calibration says nothing about a row unlike those that it was fitted on.
        is_unreliable = prediction.is_far | prediction.has_unseen_value | _find_flagged_rows(batch)
        notes = [
            _build_note(f"confidence under {minimum:g}", is_low),
            _build_note(UNRELIABLE_NOTE, is_unreliable & ~is_low),
        ]
        return is_low | is_unreliable, notes

    def _build_main_columns(
        self, prediction: Prediction, has_label: HostArray, notes: list[pl.Series]
    ) -> dict[str, Any]:
        labels = build_label_column(self._classes, prediction.labels)
        columns: dict[str, Any] = {
            "label": labels if has_label.all() else labels.set(pl.Series(~has_label), "")
        }
        if self._options.top_k is None:
            by_class = np.ascontiguousarray(prediction.probabilities.T)
            columns |= {f"p_{name}": by_class[i] for i, name in enumerate(self._model.classes)}
        columns["note"] = reduce(_join_notes, notes)
        if not self._options.labels_only:
            columns["confidence"] = prediction.confidence
        return columns | (self._neighbors.build(prediction.rows) if self._neighbors else {})

    def _build_top_columns(self, probabilities: HostArray) -> dict[str, Any]:
        """Return the `top_k` most probable classes. Equal ones come in the order of the classes."""
        remaining = probabilities.copy() if self._options.top_k else probabilities
        rows, columns = np.arange(len(remaining)), dict[str, Any]()
        for rank in range(1, min(self._options.top_k or 0, len(self._classes)) + 1):
            best = remaining.argmax(axis=1)
            columns[f"top_{rank}_label"] = self._classes.gather(best)
            columns[f"top_{rank}_probability"] = remaining[rows, best]
            remaining[rows, best] = -1
        return columns

    def _count_labels(self, labels: HostArray) -> Counter[str]:
        counts = labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels)
        return Counter({self._model.classes[i]: int(counts[i]) for i in np.flatnonzero(counts)})


def _find_flagged_rows(batch: Batch) -> HostArray:
    """Return whether a featurizer flagged each usable row, now or when it wrote the table."""
    if batch.notes is None:
        return np.zeros(len(batch.features), bool)
    notes = pl.Series(batch.notes, dtype=pl.String).fill_null("")
    is_flagged = notes.str.contains_any(list(proteins.ANOMALY_NOTES)).to_numpy()
    return is_flagged if batch.usable is None else is_flagged[batch.usable]


def _build_note(text: str, applies: HostArray) -> pl.Series:
    return pl.Series(["", text]).gather(applies.astype(np.uint32))


def _join_notes(first: pl.Series, second: pl.Series) -> pl.Series:
    return first + _build_note("; ", ((first != "") & (second != "")).to_numpy()) + second


def _expand_column(column: Any, usable: HostArray | None) -> Any:
    """Return a column of the usable records, with an empty cell for each other record."""
    if usable is None or len(column) == len(usable):
        return column
    indices = np.where(usable, np.cumsum(usable), 0)
    if isinstance(column, pl.Series):
        return pl.concat([pl.Series([""]), column]).gather(indices)
    return np.r_[np.nan, column][indices]


def _add_kept_columns(columns: dict[str, Any], kept: Any) -> None:
    """Append the input's columns. A name that the output already has gets the prefix `input_`."""
    taken = {name.casefold() for name in columns}
    for name, cells in kept.items():
        output_name = name
        while output_name.casefold() in taken or output_name in columns:
            output_name = f"input_{output_name}"
        columns[output_name] = cells
