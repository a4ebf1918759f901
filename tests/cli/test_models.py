"""`rawa fit` and `rawa predict` on tables, and the pipeline that `load` makes of their file."""

import json
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from rawa_accel import RaWaClassifier, RaWaClassifierCV, load
from rawa_accel._core.data import TrainingSet
from rawa_accel._estimators.labels import make_targets
from rawa_accel._search.folds import make_cv_splits
from rawa_accel.cli import main
from rawa_accel.io import _batches
from rawa_accel.io._formats import text
from rawa_accel.pipeline import _fit
from tests.cli.test_cli import rawa, run_and_list_imports  # noqa: F401
from tests.model_file.test_storage import rewrite

# ruff: noqa: F811

CLASSES = np.array(["007", "MIT", "细胞质"])
Y = CLASSES[np.arange(60) % 3]
X = np.random.default_rng(0).normal(size=(60, 3)) + 3 * (Y[:, None] == CLASSES) * [1, 1, 0]
X = (X * [1, 1, 1000]).round(5)
IDS = [f"P{i:02}" for i in range(60)]
TABLE = pd.DataFrame({"protein": IDS, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "site": Y})
PEER = make_pipeline(StandardScaler(), RaWaClassifier()).fit(X, Y)
QUICK = "--no-search --standardize"


@pytest.fixture(autouse=True)
def _fitted(tmp_path, monkeypatch, rawa):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("train.csv", index=False)
    assert rawa(f"fit train.csv -o m.rawa {QUICK}")[0] == 0


@pytest.fixture
def predict(rawa):
    def run(arguments, model="m.rawa"):
        status, out, err = rawa(f"predict {model} {arguments}")
        assert status == 0, err
        found = pd.read_csv(StringIO(out), dtype=str, keep_default_na=False)
        return found.assign(**found.filter(regex="^p_").replace("", "nan").astype(float))

    return run


def assert_predicted(found, ids=IDS, rows=X, peer=PEER):
    probabilities = [f"p_{name}" for name in peer.classes_]
    assert list(found) == ["id", "label", *probabilities, "note", "confidence"]
    assert found["id"].tolist() == (ids or [str(i + 1) for i in range(len(rows))])
    assert found["label"].tolist() == list(map(str, peer.predict(rows)))
    np.testing.assert_allclose(found[probabilities], peer.predict_proba(rows), atol=1e-9)


def test_fit_tunes_and_prints_a_summary(rawa, predict):
    status, out, err = rawa("fit train.csv -o m.rawa")
    splits = make_cv_splits(5, TrainingSet(X, make_targets(Y, len(Y))), None, 0)
    search = make_pipeline(StandardScaler(), RaWaClassifierCV(cv=splits)).fit(X, Y)[-1]
    peer = make_pipeline(StandardScaler(), RaWaClassifier(**search.best_params_)).fit(X, Y)
    assert (status, err) == (0, "")
    read, classes, chose, score, wrote = out.splitlines()
    assert read == "Read 60 rows, 3 features; label: column 'site'; id: column 'protein'."
    assert classes == "Rows in the 3 classes: 007 20, MIT 20, 细胞质 20."
    assert re.fullmatch(r"Chose gamma=.*standardize=True.*", chose)
    assert f"accuracy: {search.best_score_:.1%} (5 random folds)" in score
    assert wrote == "Wrote m.rawa."
    assert_predicted(predict("train.csv"), peer=peer)


def test_nested_fold_matches_fit(rawa, predict):
    result = json.loads(rawa("evaluate train.csv --folds 2 --json --predictions held.csv")[1])
    folds = pd.read_csv("held.csv")["fold"]
    train, test = np.flatnonzero(folds != folds.min()), np.flatnonzero(folds == folds.min())
    TABLE.iloc[train].to_csv("fold.csv", index=False)
    rawa("fit fold.csv -o m.rawa")
    assert load("m.rawa")[-1].gamma == pytest.approx(result["parameters"][0]["gamma"])
    assert np.mean(predict("train.csv")["label"][test] == Y[test]) == result["fold_accuracies"][0]


def test_options_reach_the_fit(rawa, monkeypatch):
    monkeypatch.setattr(_fit, "LAST_ROUND_ROWS", 30)
    options = "--landmarks 9 --class-weight balanced --seed 3 --no-standardise"
    out = rawa(f"fit train.csv -o m.rawa {options}")[1]
    _, model = load("m.rawa")
    assert (len(model.centres_), model.class_weight, model.random_state) == (9, "balanced", 3)
    assert re.search("balanced accuracy.*sample of 30 rows", out)


@pytest.mark.parametrize(
    ("columns", "options", "ids"),
    [
        ("site c extra a protein b", {}, IDS),
        ("c a b", {}, None),
        ("site a b c", {"sep": ";", "decimal": ","}, None),
        ("a b c", {"index": True}, list(map(str, range(60)))),
        ("protein a b c site", {"header": [" Protein", "A", "B ", "C", "Site"]}, IDS),
        ("protein a b c site", {"header": False}, IDS),
        ("protein a b c", {"header": False, "sep": " "}, IDS),
        ("a b c site", {"header": False}, None),
        ("a b c", {"header": False}, None),
    ],
)
@pytest.mark.parametrize("size", [1, 60])
def test_columns_are_matched(predict, columns, options, ids, size):
    table = TABLE.assign(extra=1.5)[columns.split()][:size]
    table.to_csv("new.csv", **{"index": False} | options)
    assert_predicted(predict("new.csv"), ids and ids[:size], X[:size])


def test_model_of_a_headerless_table_with_numbered_classes(rawa, predict):
    codes = np.arange(60) % 3
    np.save("train.npy", np.c_[X, codes])
    rawa(f"fit train.npy -o m.rawa {QUICK}")
    peer = clone(PEER).fit(X, codes)
    assert_predicted(predict("train.npy"), None, peer=peer)
    assert_predicted(predict("train.csv"), peer=peer)
    np.savetxt("new.txt", np.c_[500 + 7 * np.arange(60), X], "%.12g")
    assert "--id" in rawa("predict m.rawa new.txt")[2]
    assert_predicted(predict("new.txt --id 1"), [str(500 + 7 * i) for i in range(60)], peer=peer)


def test_numeric_header_is_recognized_from_the_saved_schema(rawa, predict):
    TABLE.to_csv("train.csv", index=False, header=["protein", "400", "410", "420", "site"])
    rawa(f"fit train.csv -o m.rawa {QUICK} --header")
    TABLE[["c", "a", "b"]].to_csv("new.csv", index=False, header=["420", "400", "410"])
    assert_predicted(predict("new.csv"), None)


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet", "xlsx"])
def test_many_blocks_keep_ids_and_order(rawa, monkeypatch, suffix):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 2000)
    monkeypatch.setattr(_batches, "BLOCK_CELLS", 120)
    table = pd.concat([TABLE] * 9).assign(protein=["007", "NA", "1e5"] * 180)
    if suffix in ("parquet", "xlsx"):
        getattr(table, "to_excel" if suffix == "xlsx" else "to_parquet")(f"new.{suffix}")
    else:
        table.to_csv(f"new.{suffix}", sep="," if suffix == "csv" else "\t")
    assert rawa(f"predict m.rawa new.{suffix} -o o.parquet") == (
        (0, "", "Wrote 540 rows to o.parquet.\n")
    )
    assert_predicted(pd.read_parquet("o.parquet"), table["protein"].tolist(), np.tile(X, (9, 1)))


def test_far_rows_keep_their_label_and_get_a_note(predict):
    rows = np.r_[X[:1], X[:9] * 1e6]
    np.save("far.npy", rows)
    found = predict("far.npy")
    assert_predicted(found, None, rows)
    assert found["label"].nunique() > 1
    assert found["note"].tolist() == ["", *["far from all training rows"] * 9]


def test_row_with_a_note_in_place_of_features(rawa, predict):
    table = TABLE.copy()
    table.insert(4, "note", ["", "too short", "a stand-in"] + [""] * 57)
    table.loc[1, ["a", "b", "c"]] = np.nan
    table.to_csv("noted.csv", index=False)
    found = predict("noted.csv")
    assert found["note"].tolist() == table["note"].tolist()
    assert (found["label"][1], found.iloc[1, 2:5].isna().all()) == ("", True)
    assert_predicted(found.drop(1), IDS[:1] + IDS[2:], np.delete(X, 1, 0))
    assert re.search("Row 3 .*too short.*--drop-unusable", rawa("fit noted.csv -o m.rawa")[2])
    _, out, err = rawa(f"fit noted.csv -o m.rawa {QUICK} --drop-unusable")
    assert ("59 rows, 3 features" in out, "Left out 1 row" in err) == (True, True)


def test_embeddings_take_their_labels_by_id(rawa, predict):
    with h5py.File("vectors.h5", "w") as file:
        file.update(zip([*IDS, "Q1"], [*X, X[0]], strict=True))
    labels = TABLE[["protein", "site"]].assign(family=np.arange(60) // 2)[::-1]
    labels.to_excel("labels.xlsx", index=False)
    assert "--labels" in rawa("fit vectors.h5 -o m.rawa")[2]
    given = f"vectors.h5 --labels labels.xlsx --groups family {QUICK}"
    assert re.search(r"no label \(Q1\).*--drop-unusable", rawa(f"fit {given} -o m.rawa")[2])
    assert "30 groups" in rawa(f"evaluate {given} --drop-unusable --json")[1]
    rawa(f"fit {given} --drop-unusable -o vectors.rawa")
    peer = clone(PEER).fit(X, Y, rawaclassifier__groups=(np.arange(60) // 2).astype(str))
    assert_predicted(predict("vectors.h5", "vectors.rawa"), [*IDS, "Q1"], np.r_[X, X[:1]], peer)


@pytest.mark.parametrize("name", ["y.npy", "y.txt", "named.txt"])
def test_rows_with_no_ids_take_their_labels_in_order(rawa, predict, name):
    np.save("x.npy", X)
    np.save("y.npy", Y)
    Path("y.txt").write_text("\n".join(Y), "utf-8")
    Path("named.txt").write_text("\n".join(["site", *Y]), "utf-8")
    assert rawa(f"fit x.npy --labels {name} -o x.rawa {QUICK}")[2] == ""
    assert_predicted(predict("x.npy", "x.rawa"), None)
    np.save("x.npy", X[1:])
    assert re.search("59 rows.*60 labels", rawa(f"fit x.npy --labels {name} -o x.rawa")[2])


@pytest.mark.parametrize("kind", [RaWaClassifier, RaWaClassifierCV])
def test_model_saved_from_python(predict, kind):
    rows = TABLE[["b", "a"]]
    peer = kind().fit(rows, np.arange(60) % 3 * 5)
    peer.save("own.rawa")
    assert_predicted(predict("train.csv", "own.rawa"), IDS, rows, peer)


def test_backend_by_name(predict, target):
    assert_predicted(predict(f"train.csv --backend {target.name} --device {target.device}"))


def test_load_gives_a_pipeline_for_the_raw_table():
    model = load("m.rawa")
    assert isinstance(model, Pipeline)
    assert model[:-1].get_feature_names_out().tolist() == ["a", "b", "c"]
    headerless = TABLE.set_axis(range(5), axis=1)
    for copy in (model, pickle.loads(pickle.dumps(model)), clone(model).fit(TABLE, Y)):
        for rows in (TABLE, TABLE.iloc[:, ::-1], headerless, TABLE.to_numpy()[:, :-1], X.tolist()):
            np.testing.assert_allclose(copy.predict_proba(rows), PEER.predict_proba(X), atol=1e-9)
    with pytest.raises(ValueError, match=r"lacks 1 .*'b'"):
        model.predict(TABLE.drop(columns="b"))
    with pytest.raises(ValueError, match="2 columns, but the model has 3"):
        model.predict(X[:, :2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda steps: steps[1].update(type="Future"), "Future.*Upgrade"),
        (lambda steps: steps[1].pop("mean"), "damaged"),
        (lambda steps: steps[0]["schema"].update(positions=[1]), "damaged"),
        (lambda steps: steps.clear(), "damaged"),
    ],
)
def test_altered_model_is_refused(rawa, change, cause):
    rewrite("m.rawa", lambda index, _: change(index["steps"]))
    assert re.search(cause, rawa("predict m.rawa train.csv")[2])
    with pytest.raises(ValueError, match=cause):
        load("m.rawa")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit train.csv -o train.csv", "overwrite the input"),
        ("fit short.csv --labels train.csv -o link.csv", "overwrite the input train.csv"),
        ("fit train.csv -o absent/m.rawa", "Cannot write absent"),
        ("fit train.csv -o m.rawa --features esm", "--features is for sequences"),
        ("fit train.csv -o m.rawa --label protein --ignore site", "wrong column"),
        ("fit two.csv -o m.rawa", "too few rows.*--no-search"),
        ("fit p.fasta -o m.rawa --groups family", "FASTA, which has no columns"),
        ("predict m.rawa train.csv -o link.csv", "overwrite the input train.csv"),
        ("predict m.rawa train.csv -o m.rawa", "overwrite the input m.rawa"),
        ("predict m.rawa train.csv -o o.json", r"end its name in \.csv"),
        ("predict train.csv m.rawa", "not a RaWa model"),
        ("predict absent.rawa train.csv", "absent.rawa: No such file"),
        ("predict m.rawa absent.csv -o old.csv", "absent.csv: No such file"),
        ("predict m.rawa short.csv -o old.csv", "lacks 1 of the model's 3 feature columns: 'b'"),
        ("predict m.rawa twice.csv -o old.csv", "more than one column named 'a'"),
        ("predict m.rawa narrow.csv -o old.csv", "2 feature columns; the model expects 3"),
        ("predict m.rawa spoilt.csv -o old.csv", "Row 1, column 2: 'high'"),
        ("predict m.rawa late.csv -o old.csv", "Row 302 has 3 cell.*'P9'"),
        ("predict m.rawa p.fasta -o old.csv", "fitted on a table.*rawa features"),
    ],
)
def test_invalid_command_changes_no_file(rawa, command, message):
    os.link("train.csv", "link.csv")
    TABLE[:2].to_csv("two.csv", index=False)
    TABLE.drop(columns="b").to_csv("short.csv", index=False)
    TABLE[["a", "b", "c", "a"]].to_csv("twice.csv", index=False)
    TABLE[["protein", "a", "b"]].to_csv("narrow.csv", index=False, header=False)
    Path("late.csv").write_text(pd.concat([TABLE] * 5).to_csv(index=False) + "P9,1,3\n", "utf-8")
    Path("spoilt.csv").write_text("0.5,high,0.25,007\n")
    Path("p.fasta").write_text(">P1 a\nMKV\n")
    Path("old.csv").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, err = rawa(command)
    assert status == 1
    assert re.search(f"error: .*{message}", err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_stdout_is_never_appended_to_the_input():
    before = Path("train.csv").read_bytes()
    with open("train.csv", "a", encoding="utf-8") as file, redirect_stdout(file):
        assert main(["predict", "m.rawa", "train.csv"]) == 1
    assert Path("train.csv").read_bytes() == before


def test_fit_saves_the_model_when_stdout_is_closed():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="utf-8") as pipe, redirect_stdout(pipe):
        assert main(["fit", "train.csv", "-o", "new.rawa", "--no-search"]) == 141
    assert load("new.rawa").classes_.tolist() == CLASSES.tolist()


def test_predicting_a_table_imports_no_scikit_learn():
    _, imported = run_and_list_imports(["predict", "m.rawa", "train.csv", "-o", "o.parquet"])
    assert_predicted(pd.read_parquet("o.parquet"))
    assert not imported & {"sklearn", "pandas", "jax", "cupy"}


def test_terminated_run_keeps_the_old_output():
    Path("o.csv").write_text("old")
    os.mkfifo("slow.csv")
    before, code = set(os.listdir()), "import sys, rawa_accel.cli as c; sys.exit(c.main())"
    command = [sys.executable, "-c", code, "predict", "m.rawa", "slow.csv", "-o", "o.csv"]
    with subprocess.Popen(command) as process, open("slow.csv", "wb"):
        assert set(os.listdir()) > before
        process.terminate()
        assert process.wait(20) == 128 + signal.SIGTERM  # Even though its input never ends.
    assert (set(os.listdir()), Path("o.csv").read_text()) == (before, "old")


@pytest.mark.slow
def test_manuals_examples_run(rawa):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8")
    TABLE.to_csv("proteins.csv", index=False)
    TABLE.drop(columns="site").to_csv("new.csv", index=False)
    profiles = pd.DataFrame(np.tile(X, 10)).add_prefix("f")
    profiles.insert(0, "protein", IDS)
    profiles.insert(21, "description", 0.5)
    profiles.assign(gene=1.5, organism=2.5, site=Y).to_csv("profiles.csv", index=False)
    labels = TABLE[["protein", "site"]].assign(family=np.arange(60) // 2)
    labels.to_csv("locations.tsv", sep="\t", index=False)
    with h5py.File("embeddings.h5", "w") as file:
        file.update(zip(IDS, X, strict=True))
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert (program, main(arguments)) == ("rawa", 0), line
    assert pd.read_excel("labels.xlsx", engine="openpyxl")["id"].tolist() == IDS
    assert pd.read_csv("labels.csv")["id"].tolist() == IDS
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), {})
