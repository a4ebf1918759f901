"""Results as text tables, for the terminal and the report."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rawa_accel._utils.messages import escape_unprintable, format_names, get_terminal_width
from rawa_accel.evaluation._results import HeldOut, Metrics
from rawa_accel.pipeline._labels import format_parameters

__all__ = ["TextTable", "class_table", "confusion_table", "parameter_table", "summary_table"]

_MAX_LISTED_SETTINGS = 5
_COLUMN_SEPARATOR = "  "


@dataclass(frozen=True)
class TextTable:
    """A table of text. `print` aligns its columns."""

    header: list[str]
    rows: list[list[str]]
    spans: Sequence[tuple[str, int]] = ()
    """Titles above the header, each with the number of columns under it."""

    def __str__(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(get_terminal_width, column)) for column in zip(*rows, strict=True)]
        lines = [self._format_spans(widths)] if self.spans else []
        for first, *others in rows:
            cells = [first + " " * (widths[0] - get_terminal_width(first))]
            cells += [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
            lines.append(_COLUMN_SEPARATOR.join(cells).rstrip())
        return "\n".join(lines)

    def _format_spans(self, widths: list[int]) -> str:
        titles, start = [], 0
        for title, count in self.spans:
            width = sum(widths[start : start + count]) + len(_COLUMN_SEPARATOR) * (count - 1)
            titles.append(f" {title} ".center(width, "-") if title else " " * width)
            start += count
        return _COLUMN_SEPARATOR.join(titles)


def class_table(models: Sequence[HeldOut]) -> TextTable:
    """Tabulate each class's sensitivity, precision and specificity, for `Evaluation.models`."""
    first = models[0].metrics
    header = ["sensitivity", "precision", "specificity"]
    if first.is_multilabel:
        header.append("MCC")
    rows = [
        [escape_unprintable(name), f"{first.sizes[index]:,}"]
        + [cell for model in models for cell in _format_class_metrics(model.metrics, index)]
        for index, name in enumerate(first.classes)
    ]
    spans = [("", 2), *((model.name, len(header)) for model in models)]
    return TextTable(["class", "rows", *header * len(models)], rows, spans)


def _format_class_metrics(metrics: Metrics, index: int) -> list[str]:
    fractions = metrics.sensitivity, metrics.precision, metrics.specificity
    cells = [_format_percent(values[index]) for values in fractions]
    return [*cells, _format_decimal(metrics.class_mcc[index])] if metrics.is_multilabel else cells


def summary_table(models: Sequence[HeldOut]) -> TextTable:
    """Tabulate the accuracy and the other overall metrics, with a column for each model."""
    columns = [_format_summary(model) for model in models]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return TextTable(["", *(model.name for model in models)], rows)


def _format_summary(model: HeldOut) -> dict[str, str]:
    metrics, fold_accuracies = model.metrics, model.fold_accuracies
    cells = {
        get_accuracy_name(metrics): _format_percent(metrics.accuracy),
        "95% interval": " to ".join(map(_format_percent, metrics.accuracy_interval)),
    }
    if len(metrics.accuracies) > 1:
        cells["SD over repeats"] = _format_percent(metrics.accuracy_sd, 2)
    if len(fold_accuracies) > 1:
        cells["SD over folds"] = _format_percent(fold_accuracies.std(ddof=1), 2)
    cells["majority baseline"] = _format_percent(metrics.majority_baseline)
    cells["balanced accuracy"] = _format_percent(metrics.balanced_accuracy)
    if metrics.is_multilabel:
        cells["Jaccard"] = _format_decimal(metrics.jaccard)
        cells["micro-F1"] = _format_decimal(metrics.micro_f1)
    cells["macro-F1"] = _format_decimal(metrics.macro_f1)
    cells["mean MCC" if metrics.is_multilabel else "MCC"] = _format_decimal(metrics.mcc)
    cells["time"] = f"{model.seconds:.2f} s"
    return cells


def describe_unpredicted_classes(models: Sequence[HeldOut]) -> list[str]:
    """Return a sentence for each model that never predicted one of the classes."""
    return [
        f"{model.name} never predicted {format_names(map(str, classes))}."
        for model in models
        if len(classes := model.metrics.never_predicted)
    ]


def confusion_table(metrics: Metrics) -> TextTable:
    """Tabulate the confusion matrix. Its columns are numbered, since names would be too wide."""
    if metrics.confusion is None:
        raise ValueError("Multi-label results have no confusion matrix.")
    numbers = [str(index + 1) for index in range(len(metrics.classes))]
    rows = [
        [f"{number:>{len(numbers[-1])}} {escape_unprintable(name)}", *map(str, counts)]
        for number, name, counts in zip(numbers, metrics.classes, metrics.confusion, strict=True)
    ]
    return TextTable(["true \\ predicted", *numbers], rows)


def parameter_table(model: HeldOut) -> TextTable:
    """Tabulate the settings that the folds used, most frequent first."""
    counts = Counter(map(format_parameters, model.parameters)).most_common()
    rows = [[settings, str(count)] for settings, count in counts[:_MAX_LISTED_SETTINGS]]
    if others := counts[_MAX_LISTED_SETTINGS:]:
        rows.append([f"{len(others)} more", str(sum(count for _, count in others))])
    return TextTable([f"{model.name} settings", "folds"], rows)


def get_accuracy_name(metrics: Metrics) -> str:
    return "exact match" if metrics.is_multilabel else "accuracy"


def _format_percent(fraction: float, digits: int = 1) -> str:
    return "-" if math.isnan(fraction) else f"{fraction:.{digits}%}"


def _format_decimal(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"
