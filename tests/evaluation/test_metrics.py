"""Metrics, and the tables, plots and report made of them."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sklearn_metrics

from rawa_accel._utils.messages import get_terminal_width
from rawa_accel.evaluation import Evaluation, HeldOut, WalkCurves, compute_metrics, plots, tables
from rawa_accel.evaluation._results import (
    CalibrationBins,
    compute_accuracy_interval,
    compute_coverage_curve,
)
from rawa_accel.evaluation.plots import write_report

SPECIAL_NAMES = ["$x^$", "<script>x</script>", "_hidden", "red\x1b[31m", "细胞质"]
ESCAPED_NAMES = [name.replace("\x1b", "\\x1b") for name in SPECIAL_NAMES]
CURVES = WalkCurves([0.5, 0.95], [0, 1, 2], np.array([[0.6, 0.5, 0.4], [0.6, 0.7, 0.6]]), {})


def make_held_out(y, predicted):
    metrics, predicted = compute_metrics(y, predicted), np.atleast_2d(predicted)
    scores = (predicted[..., None] == metrics.classes).astype(float)
    folds = np.arange(len(y))[None] % 2
    return HeldOut("RaWa", metrics, predicted, scores, folds, [{"steps": 1}] * 2, 1.0)


def extract_svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_compute_metrics_matches_worked_example():
    metrics = compute_metrics(list("aaabbc"), list("aabbba"))
    assert metrics.confusion.tolist() == [[2, 1, 0], [0, 2, 0], [1, 0, 0]]
    np.testing.assert_allclose(metrics.sensitivity, [2 / 3, 1, 0])
    np.testing.assert_allclose(metrics.precision, [2 / 3, 2 / 3, np.nan])
    np.testing.assert_allclose(metrics.specificity, [2 / 3, 3 / 4, 1])
    assert metrics.accuracy == pytest.approx(4 / 6)
    assert metrics.balanced_accuracy == pytest.approx(5 / 9)
    assert metrics.macro_f1 == pytest.approx((2 / 3 + 4 / 5 + 0) / 3)
    assert metrics.mcc == pytest.approx((4 * 6 - 15) / np.sqrt((36 - 18) * (36 - 14)))
    assert np.isnan(metrics.accuracy_sd)


def test_multiclass_metrics_match_sklearn():
    y, *repeats = np.random.default_rng(0).choice(4, (3, 50), p=[0.1, 0.2, 0.3, 0.4])
    metrics = compute_metrics(y, repeats)
    assert metrics.mcc == pytest.approx(
        np.mean([sklearn_metrics.matthews_corrcoef(y, p) for p in repeats])
    )
    f1_scores = [sklearn_metrics.f1_score(y, predicted, average="macro") for predicted in repeats]
    assert metrics.macro_f1 == pytest.approx(np.mean(f1_scores))


def test_summary_exposes_majority_class_predictor():
    y = np.repeat(["negative", "positive"], [49, 1])
    model = make_held_out(y, ["negative"] * 50)
    rows = dict(tables.summary_table([model]).rows)
    assert (rows["majority baseline"], rows["balanced accuracy"]) == ("98.0%", "50.0%")
    assert tables.describe_unpredicted_classes([model]) == ["RaWa never predicted 'positive'."]
    result = Evaluation("defaults", "", y, model).as_dict()
    assert (result["majority_baseline"], result["never_predicted"]) == (0.98, ["positive"])


def test_multilabel_baseline_is_most_frequent_label_set():
    y = [[1, 1], [1, 1], [1, 0], [0, 1], [0, 0]]
    assert compute_metrics(y, y).majority_baseline == 0.4


def test_multilabel_metrics_match_sklearn():
    y, *repeats = np.random.default_rng(0).random((3, 50, 4)) < [0.1, 0.3, 0.5, 0.6]
    metrics = compute_metrics(y, repeats, classes=list("abcd"))
    for actual, measure, options in [
        (metrics.accuracy, sklearn_metrics.accuracy_score, {}),
        (
            metrics.jaccard,
            sklearn_metrics.jaccard_score,
            {"average": "samples", "zero_division": 1},
        ),
        (metrics.micro_f1, sklearn_metrics.f1_score, {"average": "micro"}),
        (metrics.macro_f1, sklearn_metrics.f1_score, {"average": "macro"}),
    ]:
        assert actual == pytest.approx(np.mean([measure(y, each, **options) for each in repeats]))
    pairs = zip(np.r_[y, y].T, np.concatenate(repeats).T, strict=True)
    np.testing.assert_allclose(
        metrics.class_mcc, [sklearn_metrics.matthews_corrcoef(*p) for p in pairs]
    )
    assert metrics.sizes.tolist() == y.sum(axis=0).tolist()


def test_averages_exclude_class_without_rows():
    metrics = compute_metrics(list("aabb"), list("acbb"), classes=list("abc"))
    assert (metrics.balanced_accuracy, metrics.macro_f1) == (0.75, pytest.approx((2 / 3 + 1) / 2))
    assert metrics.confusion.tolist() == [[1, 0, 1], [0, 2, 0], [0, 0, 0]]


@pytest.mark.parametrize("correct_count", [0, 31, 40])
def test_interval_matches_wilson_and_counts_copies_once(correct_count):
    outcomes = (np.arange(40) < correct_count) * 1.0
    expected = binomtest(correct_count, 40).proportion_ci(method="wilson")
    np.testing.assert_allclose(compute_accuracy_interval(outcomes, None), expected, atol=1e-12)
    copies = compute_accuracy_interval(np.repeat(outcomes, 5), np.arange(200) // 5)
    np.testing.assert_allclose(copies, expected, atol=0.003)


def test_interval_has_nominal_coverage_with_unequal_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), rng.geometric(0.2, 100))
    trials = (rng.random(len(groups)) < rng.beta(1.5, 0.5, 100)[groups] for _ in range(400))
    lows, highs = np.transpose(
        [compute_accuracy_interval(outcomes * 1.0, groups) for outcomes in trials]
    )
    assert 0.92 < np.mean((lows < 0.75) & (highs > 0.75)) < 0.98


def test_calibration_bins_and_coverage_match_worked_example():
    confidence, correct = np.array([0.55, 0.55, 0.92, 1.0]), np.array([True, False, True, True])
    bins = CalibrationBins.from_outcomes(confidence, correct)
    np.testing.assert_allclose(bins, [[0.55, 0.96], [0.5, 1], [2, 2]])
    assert bins.error == pytest.approx(0.045)
    actual = compute_coverage_curve(confidence, correct, np.array([0.55, 0.56, 1, 1.1]))
    np.testing.assert_allclose(actual, [[1, 0.5, 0.25, 0], [0.75, 1, 1, np.nan]])


def test_repeats_are_pooled_by_class_and_averaged_in_total():
    metrics = compute_metrics([7, 7, -5, -5], [[7, 7, -5, -5], [7, 7, 7, 7]])
    assert metrics.sizes.tolist() == [2, 2]
    assert metrics.confusion.tolist() == [[2, 2], [0, 4]]
    assert (metrics.accuracy, metrics.mcc) == (0.75, 0.5)
    assert metrics.accuracy_sd == pytest.approx(np.sqrt(0.125))


@pytest.mark.parametrize(
    ("y", "predicted", "message"),
    [("ab", "a", "shape"), ("ab", "ac", "label that y lacks"), ("aa", "aa", "two classes")],
)
def test_compute_metrics_rejects_mismatched_labels(y, predicted, message):
    with pytest.raises(ValueError, match=message):
        compute_metrics(list(y), list(predicted))


def test_undefined_precision_is_dash_or_null():
    model = make_held_out(list("aabb"), list("aaaa"))
    assert tables.class_table([model]).rows[1] == ["b", "2", "0.0%", "-", "100.0%"]
    result = Evaluation("defaults", "", np.array(list("aabb")), model).as_dict()
    assert result["classes"][1]["precision"] is None
    assert result["accuracy_sd"] is None


def test_class_table_escapes_and_aligns_names():
    text = str(tables.class_table([make_held_out(SPECIAL_NAMES, SPECIAL_NAMES)]))
    assert "\x1b" not in text
    assert len({get_terminal_width(line) for line in text.splitlines()}) == 1
    assert get_terminal_width("细e\u0301") == 3


def test_plot_walk_draws_line_per_laziness():
    lines = {line.get_label(): line.get_ydata() for line in plots.plot_walk(CURVES).axes[0].lines}
    assert {label: list(values) for label, values in lines.items()} == {
        "α = 0.5": [0.6, 0.5, 0.4],
        "α = 0.95": [0.6, 0.7, 0.6],
        "no walk": [0.6, 0.6],
    }


def test_plot_roc_reports_area_per_class():
    y = np.array(list("aaaabbcc"))
    figure = plots.plot_roc(y, [make_held_out(y, list("aaabbbcc"))])
    panels = {axes.get_title(): axes.get_legend().texts[0].get_text() for axes in figure.axes}
    assert panels == {"a (4)": "RaWa 0.875", "b (2)": "RaWa 0.917", "c (2)": "RaWa 1.000"}


@pytest.mark.parametrize("n_classes", [2, 26, 70])
def test_class_names_do_not_overlap(n_classes):
    y = np.array([f"Membrane of compartment number {i}, inner side {i}" for i in range(n_classes)])
    figure = plots.plot_confusion(compute_metrics(y, y))
    figure.draw_without_rendering()
    for labels in figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels():
        assert len({label.get_text() for label in labels}) == min(
            n_classes, plots.MAX_PLOTTED_CLASSES
        )
        boxes = [label.get_window_extent() for label in labels]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert all(figure.bbox.contains(*box.min) for box in boxes)


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_report_is_self_contained_and_escapes_names(tmp_path):
    y = np.array(SPECIAL_NAMES)
    evaluation = Evaluation("paper", "Optimistic.", y, make_held_out(y, y), curves=CURVES)
    with matplotlib.rc_context({"text.usetex": True}):  # As a user's matplotlibrc might say.
        write_report(tmp_path / "report.html", evaluation, "<b>\udce9.csv", ["<i>"])
        assert matplotlib.rcParams["text.usetex"]
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    page = PageParser((tmp_path / "report.html").read_text("utf-8"))
    assert not page.tags & {"script", "b", "i", "link"}
    assert {*ESCAPED_NAMES, "RaWa on <b>\\udce9.csv", "<i>", "Optimistic."} <= set(page.texts)
    prefix = "data:image/svg+xml;base64,"
    assert all(link.startswith(prefix) for link in page.links)
    texts = (extract_svg_texts(base64.b64decode(url[len(prefix) :])) for url in page.links)
    confusion, calibration, cutoff, roc, walk = texts
    assert "expected calibration error 0.000" in calibration
    assert "confidence cut-off" in cutoff
    assert set(ESCAPED_NAMES) <= set(confusion)
    assert {f"{name} (1)" for name in ESCAPED_NAMES} <= set(roc)
    assert "α = 0.95" in walk
