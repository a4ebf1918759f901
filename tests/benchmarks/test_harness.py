"""The benchmark harness: timer, job runner, accuracy checks, saved result and report."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path
from unittest import SkipTest, mock

import numpy as np
import pytest

from benchmarks import __main__ as suite
from benchmarks.harness import accuracy, report, timer
from benchmarks.harness.results import read_results
from benchmarks.harness.runner import Job, make_measurement, run_job
from benchmarks.jobs import JOBS
from rawa_accel import RaWaClassifier
from tests.samples import make_blobs

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def restore_environment():
    with mock.patch.dict(os.environ):
        yield


def measure_two_sizes():
    for size, seconds in {1000: 0.05, 2000: 2}.items():
        for action in ("Fit", "Predict"):
            task = f"{action} Fashion-MNIST, n = {size:,}"
            yield make_measurement(task, {"seconds": seconds}, accuracy=0.9, error=2e-5)
            yield make_measurement(task, {"seconds": 8}, "Slow | peer")
            yield make_measurement(task, {"seconds": 1}, "Fast peer", accuracy=0.8)


def fail_after_one_measurement(failure):
    yield make_measurement("task", {"seconds": 1})
    match failure:
        case "crashed":
            signal.raise_signal(signal.SIGKILL)
        case "timed out":
            time.sleep(60)
        case "skipped":
            raise SkipTest("needs data")
    raise AssertionError("wrong result")


def raise_error():
    raise AssertionError("wrong result")


def test_page_and_readme_match_saved_result():
    page = report.render_page(DOCS)
    readme = report.render_readme(read_results(DOCS / report.RESULTS_NAME))
    is_current = page == (DOCS / "benchmarks.md").read_text("utf-8")
    is_current &= readme == report.README.read_text("utf-8")
    assert is_current, "Run: python -m benchmarks --report-only --output docs"


def test_readme_shows_losses_and_slow_first_calls():
    task = "Predict Shuttle, n = 43,500"
    measurements = [
        make_measurement(task, {"seconds": 2, "first_seconds": 4}),
        make_measurement(task, {"seconds": 1}, "Peer"),
    ]
    job = {"section": "svc", "measurements": measurements, "gemm_gflops": 90}
    readme = report.render_readme({"machine": {"processor": "X", "cores": 2}, "jobs": {"a": job}})
    assert "| 2.0 s (first call 4.0 s) | Peer: 1.0 s | 0.50× |\n\n<!-- /benchmarks -->" in readme
    assert "X, 2 cores, whose float32 matrix product ran at 90 GFLOP/s" in readme


def test_untimed_section_has_column_for_each_implementation():
    gain = {"accuracy": 0.6, "gain": -0.005, "gain_error": 0.002}
    tasks = {"Yeast": {"Tuned": gain}, "Digits": {"Defaults": {"accuracy": 0.9}}}
    assert report._format_section(tasks).splitlines()[::2] == [
        "|  | Tuned | Defaults |",
        "| Yeast | 60.0%, −0.5 ± 0.2 |  |",
    ]


def test_every_job_section_is_in_template():
    lines = report._TEMPLATE.read_text("utf-8").splitlines()
    assert {f"${job.section}" for job in JOBS.values()} <= set(lines)


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        ([2, 0.125, 0.5, 0.25], {"first_seconds": 2, "seconds": 0.25}),
        ([2, 1, 1.5], {"first_seconds": 2, "seconds": 1.25}),
        ([6], {"seconds": 6}),
    ],
)
def test_time_call_separates_first_call(monkeypatch, durations, expected):
    elapsed, remaining = [0], list(durations)
    monkeypatch.setattr(timer.time, "perf_counter", lambda: sum(elapsed))
    assert timer.time_call(lambda: elapsed.append(remaining.pop(0)))[1] == expected
    assert remaining == []


def test_accuracy_checks_reject_wrong_results():
    X, y, queries = make_blobs()
    model = RaWaClassifier().fit(X, y)
    labels, scores = model.predict(queries), model.decision_function(queries)
    assert accuracy.check_fit(model, X, y, queries) < 1e-6
    assert accuracy.check_labels(model, queries, labels) == 0
    assert accuracy.check_scores(model, queries, scores) < 1e-6
    with pytest.raises(AssertionError, match="exceeds the tolerance"):
        accuracy.check_labels(model, queries, (labels + 1) % 3)
    with pytest.raises(AssertionError, match="exceeds the tolerance"):
        accuracy.check_scores(model, queries, scores * np.nan)
    with pytest.raises(AssertionError, match="exceeds the tolerance"):
        accuracy.check_fit(model, X, np.roll(y, 1), queries)


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ("crashed", "SIGKILL"),
        ("timed out", "time limit"),
        ("skipped", "needs data"),
        ("failed", "wrong result"),
    ],
)
def test_run_job_reports_failure_and_keeps_measurements(status, reason):
    run_job(list, 60)  # It starts the fork server, which must not count against the timeout.
    result = run_job(partial(fail_after_one_measurement, status), 3 if "time" in status else 60)
    assert result["status"] == status
    assert reason in result["reason"]
    assert len(result["measurements"]) == 1 or status == "timed out"


@pytest.fixture
def started_jobs(monkeypatch):
    """Replace the suite by two jobs. Return the list of the functions that were started."""
    jobs = {"broken": Job("search", raise_error), "sizes": Job("svc", measure_two_sizes)}
    started = []
    monkeypatch.setattr(suite, "JOBS", jobs)
    monkeypatch.setattr(suite, "probe_gemm_rate", lambda: 91.0)
    monkeypatch.setattr(suite, "run_job", lambda *args: started.append(args[0]) or run_job(*args))
    return started


def test_suite_writes_report_and_resumes(started_jobs, tmp_path):
    assert suite.main(["--output", str(tmp_path)]) == 1
    page = (tmp_path / "benchmarks.md").read_text("utf-8")
    assert "| 50 ms, 90.0% | Fast peer: 1.0 s, 80.0% | 20× | Slow \\| peer: 8.0 s | 2e-05 |" in page
    assert "| 2.0 s, 90.0% | Fast peer: 1.0 s, 80.0% | 0.50× |" in page
    assert "| `broken` | failed | AssertionError: wrong result |" in page
    assert "| Float32 matrix product | 91 GFLOP/s (91–91 during the run) |" in page
    assert (tmp_path / "benchmarks.png").stat().st_size > 0

    with mock.patch.object(report, "draw_plot"):
        for arguments, expected in [([], [raise_error]), (["siz*"], [measure_two_sizes])]:
            started_jobs.clear()
            suite.main([*arguments, "--output", str(tmp_path)])
            assert started_jobs == expected
        suite.main(["sizes", "--budget", "0", "--output", str(tmp_path)])
    assert (tmp_path / "benchmarks.md").read_text("utf-8") == page


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a benchmark result"),
        ("[1]", "not a benchmark result"),
        (json.dumps({"machine": {"processor": "Other"}, "jobs": {}}), "processor='Other'"),
    ],
)
def test_suite_refuses_foreign_result(started_jobs, tmp_path, capsys, text, message):
    (path := tmp_path / "benchmarks.json").write_text(text)
    with pytest.raises(SystemExit):
        suite.main(["--output", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert (started_jobs, path.read_text()) == ([], text)


@pytest.mark.parametrize("name", ["ridge", "landmarks-2000", "calibration", "stages"])
def test_job_runs_at_tiny_size(monkeypatch, tmp_path, name):
    monkeypatch.setenv(timer.TINY_VARIABLE, "1")
    monkeypatch.chdir(tmp_path)
    measurements = list(JOBS[name].function())
    assert measurements[0]["implementation"] == "RaWa"
    assert all(measurement["seconds"] > 0 for measurement in measurements)
