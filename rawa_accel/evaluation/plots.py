"""The figures, and the HTML report. They use no pyplot, so they need no display."""

import math
import os
import warnings
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from io import BytesIO
from itertools import cycle

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.metrics import auc, roc_curve

from rawa_accel import __version__
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.files import atomic_write
from rawa_accel._utils.messages import escape_unprintable, get_terminal_width
from rawa_accel.evaluation import tables
from rawa_accel.evaluation._results import (
    Evaluation,
    HeldOut,
    Metrics,
    WalkCurves,
    compute_coverage_curve,
    compute_wilson_interval,
    encode_flags,
)
from rawa_accel.evaluation.tables import get_accuracy_name
from rawa_accel.pipeline._labels import format_parameters

__all__ = ["plot_calibration", "plot_confusion", "plot_cutoff", "plot_roc", "plot_walk"]

MAX_PLOTTED_CLASSES = 60
"""Beyond this many, the figures show only the largest classes."""
_MAX_ANNOTATED_CLASSES = 32
_MIN_COVERED_ROWS = 10  # The accuracy of fewer is noise.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]  # Okabe and Ito's.
_STYLE = {
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A class may be called $x$.
    "svg.fonttype": "none",  # The viewer draws the text, with glyphs that matplotlib lacks.
    "svg.hashsalt": "rawa",
}


@contextmanager
def _use_style() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


@_use_style()
def render_svg(figure: Figure) -> bytes:
    file = BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


@_use_style()
def plot_walk(curves: WalkCurves) -> Figure:
    """Plot accuracy against t for each α: the paper's Figures 1 and 2."""
    figure = Figure((7, 4))
    axes = figure.subplots()
    styles = zip(cycle(_COLORS), cycle("osD^v"))
    for laziness, accuracy in zip(curves.laziness, curves.accuracy, strict=True):
        color, marker = next(styles)
        axes.plot(
            curves.steps, accuracy, color=color, marker=marker, ms=3, label=f"α = {laziness:g}"
        )
    if curves.steps[0] == 0:
        axes.axhline(curves.accuracy[0, 0], color="0.4", ls="--", lw=1, label="no walk")
    axes.set(xlabel="steps, t", ylabel="accuracy")
    axes.set_title(format_parameters(curves.fixed), fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="0.92")
    figure.legend(loc="outside right center", frameon=False)
    return figure


@_use_style()
def plot_roc(y: HostArray, models: Sequence[HeldOut]) -> Figure:
    """Plot a ROC curve for each class against the rest: the paper's Figures 3 and 4."""
    metrics = models[0].metrics
    # A curve needs rows both in its class and outside it.
    class_indices = [
        index for index in _select_largest_classes(metrics) if 0 < metrics.sizes[index] < len(y)
    ]
    n_rows = math.ceil(len(class_indices) / (5 if len(class_indices) <= 25 else 6)) or 1
    n_columns, truth = math.ceil(len(class_indices) / n_rows) or 1, encode_flags(y, metrics)
    side_inches = 2.8 if n_columns <= 3 and n_rows == 1 else 1.85
    figure = Figure((side_inches * n_columns + 0.4, (side_inches + 0.15) * n_rows + 0.3))
    for panel, index in enumerate(class_indices):
        axes = figure.add_subplot(n_rows, n_columns, panel + 1)
        axes.plot([0, 1], [0, 1], color="0.85", lw=1)
        for model, color, line_style in zip(models, cycle(_COLORS), cycle(["-", "--"])):
            positive = np.tile(truth[:, index], len(model.scores))
            false_rate, true_rate, _ = roc_curve(positive, model.scores[..., index].ravel())
            label = f"{model.name} {auc(false_rate, true_rate):.3f}"
            axes.plot(false_rate, true_rate, color=color, ls=line_style, lw=1.3, label=label)
        name = _truncate_name(metrics.classes[index], round(side_inches * 10))
        axes.set_title(f"{name} ({metrics.sizes[index]:,})", fontsize=9)
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.tick_params(
            labelleft=panel % n_columns == 0, labelbottom=panel + n_columns >= len(class_indices)
        )
        axes.legend(loc="lower right", fontsize=7.5, frameon=False, handlelength=1.5)
    figure.supxlabel("1 − specificity", fontsize=10)
    figure.supylabel("sensitivity", fontsize=10)
    return figure


@_use_style()
def plot_confusion(metrics: Metrics) -> Figure:
    """Plot the confusion matrix, with each row as fractions of its true class."""
    if (counts := metrics.confusion) is None:
        raise ValueError("Multi-label results have no confusion matrix.")
    class_indices = _select_largest_classes(metrics)
    fractions = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[class_indices][
        :, class_indices
    ]
    names = [_truncate_name(name, 30) for name in metrics.classes[class_indices]]
    max_name_width = max(map(get_terminal_width, names))
    side_inches, margin = min(max(0.33 * len(class_indices), 2.5), 9), 0.085 * max_name_width
    rotate_labels = max_name_width * 0.09 > side_inches / len(class_indices)
    figure = Figure((side_inches + margin + 1.5, side_inches + margin * rotate_labels + 0.6))
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set_xticks(range(len(names)), names, rotation=90 * rotate_labels)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(class_indices) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(fractions).tolist():
            fraction = fractions[row, column]
            text = "<1" if fraction < 0.005 else f"{100 * fraction:.0f}"
            color = "white" if fraction > 0.55 else "black"
            axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
    bar = axes.inset_axes((1 + 0.15 / side_inches, 0, 0.15 / side_inches, 1))
    figure.colorbar(image, cax=bar, format=PercentFormatter(1), label="fraction of the true class")
    return figure


@_use_style()
def plot_calibration(evaluation: Evaluation) -> Figure:
    """Plot RaWa's reliability diagram, above a histogram of its probabilities."""
    bins, metrics = evaluation.calibration, evaluation.rawa.metrics
    if bins is None:
        raise ValueError("This plot needs the probabilities. Evaluate with scores=True.")
    counts = bins.counts / len(metrics.correct)  # Every repeat tests the same rows.
    bounds = np.array(list(map(compute_wilson_interval, bins.observed, counts))).T
    figure = Figure((4.4, 5))
    axes, histogram = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    axes.plot([0, 1], [0, 1], color="0.6", ls="--", lw=1)
    errors = np.abs(bounds - bins.observed)
    axes.errorbar(bins.stated, bins.observed, errors, color=_COLORS[0], marker="o", ms=4, lw=1.3)
    axes.set_title(f"expected calibration error {bins.error:.3f}", fontsize=9)
    is_multilabel = metrics.is_multilabel
    axes.set_ylabel("fraction of rows that have the label" if is_multilabel else "accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="0.92")
    histogram.bar(np.minimum(bins.stated // 0.1, 9) / 10 + 0.05, counts, 0.09, color="0.7")
    histogram.set_xlabel("probability of a label" if is_multilabel else "confidence")
    histogram.set(ylabel="count", xlim=(-0.02, 1.02))
    return figure


@_use_style()
def plot_cutoff(model: HeldOut) -> Figure:
    """Plot the fraction of rows that pass each minimum confidence, and their accuracy."""
    thresholds, metrics = np.linspace(0, 1, 101), model.metrics
    coverage, accuracy = compute_coverage_curve(model.confidence, metrics.correct, thresholds)
    accuracy[coverage * metrics.correct.shape[1] < _MIN_COVERED_ROWS] = np.nan
    figure = Figure((4.4, 5))
    axes = figure.subplots()
    name = get_accuracy_name(metrics)
    axes.plot(thresholds, accuracy, color=_COLORS[0], label=f"{name} of the rows kept")
    axes.plot(thresholds, coverage, color=_COLORS[1], ls="--", label="fraction of rows kept")
    axes.set(xlabel="confidence cut-off", xlim=(0, 1), ylim=(0, 1.02), yticks=thresholds[::10])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", frameon=False, ncols=2)
    return figure


def _select_largest_classes(metrics: Metrics) -> HostArray:
    return np.sort(np.argsort(-metrics.sizes, kind="stable")[:MAX_PLOTTED_CLASSES])


def _truncate_name(name: object, width: int) -> str:
    """Return `name` cut in the middle to `width`, since names often differ only at one end."""
    text = escape_unprintable(name)
    if get_terminal_width(text) <= width:
        return text
    half = width * len(text) // get_terminal_width(text) // 2
    return f"{text[:half]}…{text[1 - half :]}"


def write_report(
    path: str | os.PathLike[str], evaluation: Evaluation, title: str, notes: Sequence[str] = ()
) -> None:
    """Write the tables and plots to `path`. The notes are shown under the title."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    models, metrics, curves = evaluation.models, evaluation.rawa.metrics, evaluation.curves
    page = environment.from_string(template).render(
        title=escape_unprintable(title),
        notes=map(escape_unprintable, notes),
        evaluation=evaluation,
        summary=tables.summary_table(models),
        unpredicted=map(escape_unprintable, tables.describe_unpredicted_classes(models)),
        classes=tables.class_table(models),
        parameters=[tables.parameter_table(model) for model in models if model.parameters],
        confusion=None if metrics.is_multilabel else _encode_data_url(plot_confusion(metrics)),
        calibration=_encode_data_url(plot_calibration(evaluation)),
        cutoff=_encode_data_url(plot_cutoff(evaluation.rawa)),
        roc=_encode_data_url(plot_roc(evaluation.y, models)),
        walk=None if curves is None else _encode_data_url(plot_walk(curves)),
        max_plotted_classes=MAX_PLOTTED_CLASSES,
        version=__version__,
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _encode_data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + b64encode(render_svg(figure)).decode()
