"""The command's thread limits, signals and output paths."""

import os
import signal
from pathlib import Path

import pytest

from rawa_accel import load
from rawa_accel._utils import threads
from rawa_accel.cli import exit_on_signals, limit_threads
from tests.cli.test_cli import data, rawa  # noqa: F401
from tests.samples import run_python

# ruff: noqa: F811

FIT = "fit data.csv --ignore family --no-search"


def test_thread_limit_reaches_every_library_in_a_new_process():
    code = """
        from rawa_accel.cli import limit_threads
        with limit_threads(1, False):
            import joblib, polars
            from rawa_accel._utils.threads import get_worker_count
            print(get_worker_count(), polars.thread_pool_size(), joblib.cpu_count())
    """
    assert run_python(code, OPENBLAS_NUM_THREADS="2") == "1 1 1\n"


@pytest.fixture
def large_node(monkeypatch, tmp_path):
    """Mock a machine with 128 cores, and return the path of its cgroup's CPU limit."""
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)), raising=False)
    monkeypatch.setattr(threads, "_CGROUP_CPU_LIMIT", tmp_path / "cpu.max")
    for name in "POLARS_MAX_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cpu.max"


@pytest.mark.parametrize(
    ("affinity", "quota", "expected"), [(2, "max", "1"), (128, "400000", "2"), (128, "max", "64")]
)
def test_polars_threads_follow_affinity_and_cgroup(
    large_node, monkeypatch, affinity, quota, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    large_node.write_text(f"{quota} 100000\n")
    with limit_threads(None, is_streaming=True):
        assert os.environ["POLARS_MAX_THREADS"] == expected


@pytest.mark.usefixtures("large_node")
def test_thread_limit_holds_with_a_blas_that_cannot_be_queried(monkeypatch):
    monkeypatch.setattr(threads, "get_blas_libraries", list)
    assert threads.get_worker_count() == 128
    with limit_threads(1, is_streaming=False):
        assert threads.get_worker_count() == 1


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_signal_leaves_no_temporary_file(rawa, monkeypatch, name):
    number = getattr(signal, name)
    previous = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    try:
        assert rawa(f"{FIT} -o m.rawa")[0] == 128 + number
    finally:
        signal.signal(number, previous)
    assert os.listdir() == ["data.csv"]


def test_hangup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with exit_on_signals():
            assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.usefixtures("data")
def test_write_error_names_the_model(rawa, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    status, _, err = rawa(f"{FIT} -o m.rawa")
    assert (status, "m.rawa" in err, "No space left on device" in err) == (1, True, True)


@pytest.mark.usefixtures("data")
def test_output_with_a_trailing_slash_is_a_directory(rawa):
    assert rawa(f"{FIT} -o models/")[0] == 0
    assert len(load("models/data.rawa").classes_) == 3
    assert rawa("predict models/data.rawa data.csv -o out/ --format tsv")[0] == 0
    assert Path("out/data.tsv").read_text("utf-8").startswith("id\tlabel\t")
    assert rawa("evaluate data.csv --model models/data.rawa --predictions held/")[0] == 0
    assert Path("held/predictions.csv").is_file()
    assert "is a file" in rawa("predict models/data.rawa data.csv -o data.csv/")[2]
    assert "overwrite data.csv" in rawa("predict models/data.rawa data.csv -o .")[2]
