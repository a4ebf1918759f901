"""The commands on stdin, on broken pipes and full disks, and what their output may replace."""

import bz2
import gzip
import io
import os
import pickle
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from threading import Thread

import pandas as pd
import pytest

from rawa_accel import load
from rawa_accel._utils.messages import make_error
from rawa_accel.cli import _fit as fit
from rawa_accel.cli import main
from rawa_accel.io._formats import text
from tests.cli.test_cli import rawa  # noqa: F401
from tests.proteins.samples import format_fasta, make_protein
from tests.samples import make_blobs

# ruff: noqa: F811

X = make_blobs(36, 3)[0]
TABLE = pd.DataFrame(X.round(4), columns=list("abc")).assign(site=["CYT", "MIT", "NUC"] * 12)
CSV = TABLE.to_csv(index=False).encode()
FASTA = format_fasta(
    (f"P{row}", "ab"[row % 2], make_protein(40, seed=row)) for row in range(12)
).encode()


@pytest.fixture(autouse=True)
def _fitted(tmp_path, monkeypatch, rawa):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_bytes(CSV)
    assert rawa("fit train.csv -o m.rawa --no-search")[0] == 0


@pytest.fixture
def pipe_in(monkeypatch):
    return lambda content: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
@pytest.mark.parametrize("content", [CSV, FASTA], ids=["table", "fasta"])
def test_dash_is_stdin(rawa, pipe_in, content, pack):
    Path("input").write_bytes(content)
    commands = ["fit {} -o m.rawa --no-search", "predict m.rawa {}"]
    commands += ["evaluate {} --no-search --folds 2", "features {}"][: 1 + (content is FASTA)]
    for command in commands:
        pipe_in(pack(content))
        status, out, _ = rawa(command.format("-"))
        assert status == 0
        # An evaluation ends with its times.
        assert out.split("\n\n")[:2] == rawa(command.format("input"))[1].split("\n\n")[:2]


def test_no_row_of_a_long_pipe_is_lost(rawa, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 5000)
    os.mkfifo("pipe")
    content = CSV + CSV.partition(b"\n")[2] * 199
    writer = Thread(target=Path("pipe").write_bytes, args=[content], daemon=True)
    writer.start()
    assert "Read 7,200 rows" in rawa("fit pipe -o m.rawa --no-search")[1]


def test_labels_on_stdin(rawa, pipe_in):
    TABLE.drop(columns="site").to_csv("x.csv", index=False)
    pipe_in(TABLE["site"].to_csv(index=False).encode())
    assert "CYT 12" in rawa("fit x.csv --labels - -o m.rawa --no-search")[1]
    assert "not both" in rawa("fit - --labels - -o m.rawa")[2]


def test_binary_format_on_stdin_is_named(rawa, pipe_in):
    pipe_in(TABLE.to_parquet())
    assert "Parquet, which is read only from a file" in rawa("predict m.rawa -")[2]


def run(arguments, **options):
    code = "import sys, rawa_accel.cli as c; sys.exit(c.main())"
    command = [sys.executable, "-B", "-c", code, *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_file_on_stdin_is_not_overwritten():
    with open("train.csv") as file:
        assert "overwrite the input" in run("predict m.rawa - -o train.csv", stdin=file).stderr
    assert Path("train.csv").read_bytes() == CSV


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit train.csv -o other.csv", "a model replaces only a model"),
        ("fit train.csv -o text.rawa", "a model replaces only a model"),
        ("fit train.csv -o -", "not written to stdout"),
        ("predict m.rawa train.csv -o model", "would replace the model"),
        ("features p.fasta -o model", "would replace the model"),
    ],
)
def test_models_and_other_files_do_not_replace_each_other(rawa, command, message):
    for name in ("other.csv", "text.rawa"):
        Path(name).write_bytes(CSV)
    Path("p.fasta").write_bytes(FASTA)
    Path("model").write_bytes(Path("m.rawa").read_bytes())
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, err = rawa(command)
    assert (status, message in err) == (1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_model_replaces_an_empty_file(rawa):
    Path("made-by-mktemp").touch()
    assert rawa("fit train.csv -o made-by-mktemp --no-search")[0] == 0
    assert len(load("made-by-mktemp").classes_) == 3


@pytest.mark.parametrize(
    ("command", "product"),
    [
        ("fit titled.csv --no-search -o new.rawa", "new.rawa"),
        ("predict m.rawa titled.csv -o o.csv", "o.csv"),
        ("features p.fasta -o o.csv", "o.csv"),
        ("evaluate titled.csv --no-search --no-svm --folds 2 --report r", "r/report.html"),
    ],
)
def test_output_is_written_when_both_streams_are_closed(command, product):
    Path("titled.csv").write_bytes(b"A title, which gets a warning\n" + CSV)
    Path("p.fasta").write_bytes(FASTA)
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open(os.dup(writer), "w") as out,
        open(writer, "w") as err,
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        assert main(command.split()) in (0, 141)
    assert Path(product).stat().st_size > 1000


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["o.xlsx", "o.csv.gz", "o.parquet"])
def test_full_disk_error_names_the_output(name):
    Path(name).symlink_to("/dev/full")
    Path("long.csv").write_bytes(CSV + CSV.partition(b"\n")[2] * 30)
    result = run(f"predict m.rawa long.csv -o {name}")
    message = f"rawa: error: Cannot write {name}: No space left on device.\n"
    assert (result.returncode, result.stderr) == (1, message)


def test_file_name_is_never_rewritten(rawa):
    assert "error: n_landmarks.csv: No such file" in rawa("fit n_landmarks.csv -o m.rawa")[2]


def test_error_spells_options_as_flags(rawa, monkeypatch):
    error = make_error(ValueError, "Lower {n_landmarks} or {gamma}; try {n_landmarks=20}.")
    assert str(error) == "Lower n_landmarks or gamma; try n_landmarks=20."

    def fail(options):
        raise pickle.loads(pickle.dumps(error))

    monkeypatch.setattr(fit, "run_fit", fail)
    assert "Lower --landmarks or gamma; try --landmarks 20." in rawa("fit a -o b")[2]
