"""The `rawa` command, as a user runs it."""

import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest

from rawa_accel import __version__
from rawa_accel._utils.threads import get_worker_count
from rawa_accel.cli import main
from rawa_accel.cli._parser import parse_arguments

LABELS = ["007", "1e5", "细胞质"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = np.random.default_rng(0).normal(size=(36, 2)) + np.arange(36)[:, None] % 3 * 3
    rows = [f"P{i},{i // 4},{a:.3f},{b:.3f},{LABELS[i % 3]}\n" for i, (a, b) in enumerate(X)]
    (tmp_path / "data.csv").write_text("".join(["protein,family,a,b,site\n", *rows]), "utf-8")
    return tmp_path / "data.csv"


@pytest.fixture
def rawa(capsys):
    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def run_and_list_imports(arguments):
    code = "import rawa_accel.cli; rawa_accel.cli.main()"
    command = [sys.executable, "-X", "importtime", "-c", code, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, set(re.findall(r"\| +(\w+)", result.stderr))


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    out, imported = run_and_list_imports(arguments)
    assert "usage: rawa" in out
    assert "argparse" in imported
    assert not imported & {"sklearn", "jax", "cupy", "matplotlib", "duckdb", "numpy"}


def test_help_examples_parse(rawa):
    status, out, _ = rawa("--help")
    assert (status, rawa("")) == (0, (2, "", out))
    assert "where proteins lie" in out
    examples = re.findall(r"^  rawa (.+?)  ", out, re.M)
    assert {parse_arguments(each.split()).command for each in examples} == {
        "fit",
        "predict",
        "evaluate",
    }


@pytest.mark.parametrize(
    "command", ["fit a -o b", "predict a b", "evaluate a", "features a", "demo", "info"]
)
def test_threads_option_is_applied_and_restored(rawa, monkeypatch, command):
    counts, before = [], (get_worker_count(), os.getenv("OMP_NUM_THREADS"))
    name = command.split()[0]
    target = f"rawa_accel.cli._{name.replace('demo', 'evaluate')}.run_{name}"
    monkeypatch.setattr(target, lambda options: counts.append(get_worker_count()))
    assert rawa(f"{command} --threads 1")[0] == 0
    assert (counts, (get_worker_count(), os.getenv("OMP_NUM_THREADS"))) == ([1], before)


@pytest.mark.slow
def test_info_lists_every_backend(rawa):
    status, out, _ = rawa("info")
    assert status == 0
    assert out.startswith(f"rawa-accel {__version__}\nnumpy, device 0: ")
    assert re.search(r"^jax, device 0: .* GB free$", out, re.M)
    assert re.search(r"^cupy(, device 0: |: cannot run\. \w)", out, re.M)


@pytest.mark.slow
def test_demo(rawa):
    status, out, _ = rawa("demo --backend numpy")
    assert status == 0
    assert re.search(r"^VAC +30 +0\.0% .* - +100\.0%$", out, re.M)
    assert re.search(r"^time +[\d.]+ s +[\d.]+ s$", out, re.M)
    accuracies = re.search(r"RaWa +RBF SVM\naccuracy +([\d.]+)% +([\d.]+)%", out).groups()
    assert all(59 < float(accuracy) < 62 for accuracy in accuracies)


def test_evaluate_defaults_to_nested_and_prints_roles(rawa, data):
    status, out, err = rawa("evaluate data.csv --groups family --folds 2")
    assert status == 0
    assert err == (
        "Read 36 rows, 2 features; label: column 'site'; id: column 'protein'; "
        "groups: column 'family'.\nRows in the 3 classes: 007 12, 1e5 12, 细胞质 12.\n"
    )
    words = " ".join(out.split())
    assert "keeps 9 groups whole" in words
    assert "tuned inside each fold" in words
    assert all(f"{label} 12 " in words for label in LABELS)
    assert "SVM" not in out


def test_json_is_strict_and_alone_on_stdout(rawa, data):
    status, out, _ = rawa("evaluate data.csv --ignore 2 --no-search --json --report out/new")
    result = json.loads(out, parse_constant=pytest.fail)
    assert status == 0
    assert result["accuracy"] == pytest.approx(np.trace(result["confusion_matrix"]) / 36)
    assert result["accuracy_sd"] is None
    assert [each["name"] for each in result["classes"]] == LABELS
    assert (result["features"], result["optimistic"]) == (2, False)
    page = (data.parent / "out/new/report.html").read_text("utf-8")
    assert page.count("<img") == 5
    assert f"{result['svm']['accuracy']:.1%}" in page


def test_options_reach_the_evaluation(rawa, data):
    options = "--paper --no-svm --folds 2 --repeats 2 --seed 7 --class-weight balanced"
    result = json.loads(rawa(f"evaluate data.csv --json --label site --id 1 {options}")[1])
    assert (result["protocol"], result["optimistic"], result["svm"]) == ("paper", True, None)
    assert (len(result["fold_accuracies"]), len(result["repeat_accuracies"])) == (4, 2)
    assert re.search("seed 7.*optimistic.*weighted", result["method"])


def test_text_options_reach_the_reader(rawa, data):
    text = data.read_text("utf-8").replace(",", "\t").replace(".", ",")
    data.write_text("a\tb\tc\td\te\n" + text, "utf-16")
    options = "--delimiter tab --decimal , --encoding utf-16 --skip-rows 1 --header"
    status, _, err = rawa(f"evaluate data.csv --no-search {options}")
    assert status == 0
    assert "36 rows, 3 features" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing\x1b.csv", r"missing\\x1b.csv: No such file"),
        (".", "directory"),
        ("data.csv --label place", "no column 'place'"),
        ("data.csv --label protein --ignore site", "wrong column"),
        ("data.csv --report data.csv", "takes a directory"),
        ("data.csv --report data.csv/inside", "Cannot write a report"),
        ("data.csv --predictions data.csv", "would overwrite"),
        ("data.csv --predictions held.json", "end its name in"),
        ("data.csv --predictions -", "needs a file's name"),
        ("data.csv --model data.csv", "not a RaWa model"),
        ("data.csv --model m.rawa --folds 3", "--folds is for training"),
        ("data.csv --paper --no-search", "not allowed with"),
        ("data.csv --folds 1", "at least 2"),
        ("data.csv --seed -1", "at least 0"),
        ("data.csv --delimiter ab", "one character"),
        ("data.csv --encoding hex", "not a known text encoding"),
        ("data.csv --backend numpy --device gpu", "numpy"),
    ],
)
def test_invalid_arguments_fail_before_any_fit(rawa, data, monkeypatch, arguments, message):
    monkeypatch.delattr("rawa_accel.pipeline._fit.Trainer.fit")
    status, out, err = rawa(f"evaluate {arguments}")
    assert (status in (1, 2), out) == (True, "")
    assert re.search(f"error: .*{message}", err, re.I)


@pytest.mark.parametrize("link", [os.rename, os.link, os.symlink])
def test_report_never_overwrites_the_input(rawa, data, link):
    content = data.read_bytes()
    link(data, "report.html")
    status, _, err = rawa(f"evaluate {'data.csv' if data.exists() else 'report.html'} --report .")
    assert status == 1
    assert "would overwrite" in err
    assert (data.parent / "report.html").read_bytes() == content


def test_non_ascii_names_are_escaped_on_an_ascii_terminal(data):
    with open("out.txt", "w", encoding="ascii") as file, redirect_stdout(file):
        assert main(["evaluate", "data.csv", "--no-search"]) == 0
    assert b"\\u7ec6" in (data.parent / "out.txt").read_bytes()


def test_closed_pipe_is_no_error(data, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="utf-8") as pipe, redirect_stdout(pipe):
        assert main(["evaluate", "data.csv", "--no-search"]) == 141
    assert "error" not in capsys.readouterr().err
