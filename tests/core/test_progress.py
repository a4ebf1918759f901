"""What a slow fit tells its user."""

import itertools
import re
import threading

import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._core.solvers import cost_model
from rawa_accel._utils import progress
from rawa_accel.cli import main
from rawa_accel.datasets import load_yeast

X, Y = (each[:400] for each in load_yeast())


@pytest.fixture
def slow_machine(monkeypatch):
    """Each look at the clock takes seven seconds, and a fit a few minutes."""
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 7).__next__)
    monkeypatch.setattr(cost_model, "_MIN_CPU_RATE", 1.0)
    monkeypatch.setattr(cost_model, "_measure_rate", lambda *_: 1e4)


@pytest.mark.parametrize(
    "settings", [{}, {"solver": "cg"}, {"regularization": 0}, {"n_landmarks": 50}]
)
def test_slow_fit_gives_its_estimate_once(slow_machine, caplog, settings):
    RaWaClassifier(backend="numpy", **settings).fit(X, Y)
    (message,) = caplog.messages
    assert re.fullmatch(r"Fitting \d+ rows should take about \d+ (minutes|hours)\.", message)


def test_fit_that_the_device_finishes_soon_says_nothing(monkeypatch, caplog):
    monkeypatch.setattr(cost_model, "_MIN_CPU_RATE", 1.0)
    monkeypatch.setattr(cost_model, "perf_counter", itertools.count(0, 0.01).__next__)
    RaWaClassifier(backend="numpy").fit(X, Y)
    assert caplog.messages == []


def test_lines_grow_rarer(slow_machine, caplog):
    caplog.set_level("INFO", "rawa_accel.progress")
    assert sum(progress.track_progress(range(1000), "Adding")) == 499_500
    assert caplog.messages[0] == "Adding: step 3 of 1,000, 21 seconds."
    assert len(caplog.messages) < 50


def test_command_writes_whole_lines_to_a_log(slow_machine, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 5)
    lines = [f"{a},{b},{label}" for (a, b, *_), label in zip(X, Y, strict=True)]
    (table := tmp_path / "train.csv").write_text("\n".join(["a,b,label", *lines]))
    assert main(["fit", str(table), "--no-search", "-o", str(tmp_path / "model.rawa")]) == 0
    log = capsys.readouterr().err
    assert "rows should take about" in log
    assert "\nWalking: step 1 of 1, 7 seconds.\n" in log
    assert "\r" not in log
    assert not progress.logger.handlers


def test_bar_that_is_interrupted_while_it_draws_blocks_no_other_thread(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    bar = progress.track_progress(range(3), "Counting", verbose=True)
    monkeypatch.setattr(bar, "display", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bar.refresh()
    monkeypatch.undo()
    closer = threading.Thread(target=bar.close, daemon=True)
    closer.start()
    closer.join(60)
    assert not closer.is_alive()
