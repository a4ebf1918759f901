"""benchmarks/gpu_check.py, at tiny sizes on the CPU and the CuPy mock."""

import json
import os
from unittest import mock

import pytest

from benchmarks import gpu_check, peers
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import TINY_VARIABLE
from benchmarks.jobs import gpu

CUPY_JOBS = [name for name in gpu_check.BENCHMARK_TIMEOUTS if name.endswith("-cupy")]


@pytest.fixture(autouse=True)
def tiny_sizes():
    with mock.patch.dict(os.environ, {TINY_VARIABLE: "1"}):
        yield


def run_in_process(name):
    pytest.importorskip(name.rpartition("-")[2])
    return list(gpu_check.make_job(name).function())


@pytest.mark.parametrize("name", [*CUPY_JOBS, "plain-predict-jax", "esm-transformers"])
def test_job_reports_timings(name):
    measurements = run_in_process(name)
    assert measurements
    assert all(measurement["seconds"] > 0 for measurement in measurements)


def test_wrong_peer_result_raises(monkeypatch):
    monkeypatch.setattr(peers.CupyPeer, "apply_exp", lambda self, x: 1.1 * self.xp.exp(x))
    with pytest.raises(AssertionError, match="exceeds the tolerance"):
        run_in_process("plain-fit-cupy")


def test_report_is_saved_after_each_job_and_failure_does_not_stop_run(monkeypatch, tmp_path):
    path, saved_names = tmp_path / "report.json", []

    def run_before_deadline(*_):
        saved_names.append(list(json.loads(path.read_text())["jobs"]) if path.exists() else [])
        return {"status": "failed", "reason": "", "seconds": 1, "measurements": [], "log": ""}

    monkeypatch.setattr(gpu_check, "run_before_deadline", run_before_deadline)
    assert gpu_check.main(["fit-*", "--tiny", "--out", str(path)]) == 1
    assert saved_names == [[], ["fit-cupy"], ["fit-cupy", "fit-torch"]]


def test_spent_budget_skips_jobs(tmp_path, capsys):
    assert gpu_check.main(["fit-jax", "--budget", "0", "--out", str(tmp_path / "out.json")]) == 0
    assert "the time budget was spent" in capsys.readouterr().out


@pytest.mark.parametrize(("budget", "expected"), [(60, [110, 110, 60]), (340, [220, 220, 120])])
def test_timeouts_scale_up_to_budget(budget, expected):
    timeouts = gpu_check.scale_timeouts(["tests-cupy", "tests-jax", "fit-jax"], budget)
    assert list(timeouts.values()) == expected


def test_targets_compare_with_fastest_peer():
    predict, fit = gpu.get_predict_task(8), gpu.get_fit_task(89)
    measurements = [
        make_measurement(predict, {"seconds": 1, "pairs_per_second": 1.2e12}),
        make_measurement(predict, {"seconds": 12}, "cupy"),
        make_measurement(predict, {"seconds": 2}, "jax"),
        make_measurement(fit, {"seconds": 1}),
        make_measurement(fit, {"seconds": 2}, "RaWa on torch"),
        make_measurement(fit, {"seconds": 4}, "cupy"),
    ]
    saved = {"jobs": {"all": {"section": "gpu", "measurements": measurements}}}
    verdicts = [(target["value"], target["met"]) for target in gpu_check.evaluate_targets(saved)]
    assert verdicts == [(1.2e12, True), (2, False), (1, False), (4, True)]
