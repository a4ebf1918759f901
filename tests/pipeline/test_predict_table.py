"""`predict_table`, and the options that it shares with `rawa predict`."""

import zipfile
from io import StringIO

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from scipy.sparse import csr_array

from rawa_accel import RaWaClassifier, proteins
from rawa_accel._core.predictor import Predictor
from rawa_accel.cli import _parser, main
from rawa_accel.io import OUTPUT_FORMATS, Dataset
from rawa_accel.pipeline import fit_pipeline, predict_table, save_pipeline
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._metadata import hash_rows, hash_sequences
from rawa_accel.pipeline._output import FAR_NOTE, UNRELIABLE_NOTE
from tests.samples import make_blobs

X, Y, Q = make_blobs()
TRAIN = pd.DataFrame(X, columns=list("abcd")).assign(
    id=[f"patient-{row}" for row in range(60)], label=np.array(["x", "y", "z"])[Y]
)
NEW = pd.DataFrame(np.r_[Q, [[7, 0, 0, 0]], [[np.nan] * 4]], columns=list("abcd")).assign(
    id=[f"q{row}" for row in range(42)], gene="007", label="x"
)


@pytest.fixture(scope="module")
def model():
    return fit_pipeline(TRAIN, search=False, standardize=True)


@pytest.fixture
def saved(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pipeline("m.rawa", model)
    NEW.to_csv("new.csv", index=False)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--min-confidence 0.8 --neighbours 2", {"min_confidence": 0.8, "neighbours": 2}),
        ("--top-k 2 --keep-columns gene", {"top_k": 2, "keep_columns": "gene"}),
        ("--top-k 0", {"top_k": 0}),
    ],
)
def test_predict_table_equals_the_command_output(model, flags, options):
    assert main(f"predict m.rawa new.csv -o out.parquet {flags}".split()) == 0
    for arguments in ("m.rawa", "new.csv"), (model, NEW):
        assert_frame_equal(predict_table(*arguments, **options), pl.read_parquet("out.parquet"))


def test_top_k_lists_the_most_probable_classes(model):
    table, probabilities = predict_table(model, NEW[:40], top_k=5), model.predict_proba(Q)
    order = np.argsort(-probabilities)
    assert table.columns[:6] == [
        "id",
        "label",
        "note",
        "confidence",
        "top_1_label",
        "top_1_probability",
    ]
    assert_array_equal(table.select("^top_._label$"), model.classes_[order])
    assert_allclose(table.select("^top_._probability$"), np.sort(probabilities)[:, ::-1])


def test_top_k_zero_computes_no_probability(model, monkeypatch):
    expected = predict_table(model, NEW).select("id", "label", "note")
    monkeypatch.delattr(Predictor, "predict_proba_with_log_scales")
    assert_frame_equal(predict_table(model, NEW, top_k=0), expected)
    assert expected["note"][40] == FAR_NOTE


def test_top_k_zero_flags_far_rows_by_their_exact_distances(model, monkeypatch):
    expected = predict_table(model, NEW).select("id", "label", "note")
    predict_indices = Predictor.predict_indices_with_log_scales

    def predict_with_errors(*arguments, **options):
        labels, log_scales = predict_indices(*arguments, **options)
        threshold = BatchPredictor(model)._min_log_scale
        return labels, np.where(log_scales < threshold, 0.9, 1.1) * threshold

    monkeypatch.setattr(Predictor, "predict_indices_with_log_scales", predict_with_errors)
    assert_frame_equal(predict_table(model, NEW, top_k=0), expected)


def test_saved_classifier_keeps_its_outlier_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr("rawa_accel._estimators.classifier._MIN_LARGE_MODEL_SIZE", 100)
    rows = np.random.default_rng(0).normal(size=(60, 3))
    RaWaClassifier().fit(rows, rows[:, 0] > 0).save(tmp_path / "m.rawa")
    monkeypatch.delattr(Predictor, "outlier_threshold")
    notes = predict_table(tmp_path / "m.rawa", np.array([[0.1, 0, 0], [5, 0, 0]]))["note"]
    assert notes.to_list() == [None, FAR_NOTE]


def test_kept_columns_come_last_and_never_replace_an_output_column(model):
    table = predict_table(model, NEW, keep_columns=["gene", "label"])
    assert table.columns[-3:] == ["confidence", "gene", "input_label"]
    assert table.select("gene", "input_label").unique().rows() == [("007", "x")]
    assert table["label"][:40].to_list() == model.predict(Q).tolist()


def test_far_row_never_passes_min_confidence(model):
    plain, strict = (predict_table(model, NEW, min_confidence=each) for each in (0, 0.01))
    assert (plain["label"][40] is not None, plain["confidence"][40] > 0.01) == (True, True)
    assert (strict["label"][40], strict["note"][40]) == (None, f"{FAR_NOTE}; {UNRELIABLE_NOTE}")
    assert strict["label"][:40].null_count() == plain["note"][:40].count()


def test_row_flagged_in_a_feature_table_never_passes_min_confidence(model):
    rows = TRAIN[:3].assign(note=["", "checked by Ann", proteins.ANOMALY_NOTES[1]])
    labels = predict_table(model, rows, min_confidence=0.01)["label"]
    assert labels.is_null().to_list() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_confidence": 80}, "min_confidence must be"),
        ({"top_k": -1}, "top_k must be"),
        ({"neighbours": 101}, "neighbours must be"),
        ({"keep_columns": "absent"}, "no column 'absent'"),
        ({"organism": "plant"}, "organism is for sequences"),
    ],
)
def test_invalid_option_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        predict_table(model, NEW, **options)


def test_input_in_memory_is_left_unchanged():
    rows = Q.copy()
    predict_table(fit_pipeline(X, Y, search=False, standardize=True), rows)
    assert_array_equal(rows, Q)


def test_sparse_input_matches_dense_input():
    classifier = RaWaClassifier().fit(X, Y)
    assert_frame_equal(predict_table(classifier, csr_array(Q)), predict_table(classifier, Q))


def test_lone_classifier_gives_no_label_to_a_row_with_nan():
    classifier, rows = RaWaClassifier().fit(X, Y), np.r_[Q[:2], [[0, np.nan, 0, 0]]]
    expected = [*map(str, classifier.predict(Q[:2])), None]
    assert predict_table(classifier, rows)["label"].to_list() == expected


@pytest.mark.usefixtures("saved")
def test_format_applies_to_stdout_and_overrides_the_suffix(capsys):
    assert main(["predict", "m.rawa", "new.csv", "--format", "tsv"]) == 0
    assert len(pd.read_csv(StringIO(capsys.readouterr().out), sep="\t").columns) == 7
    assert main(["predict", "m.rawa", "new.csv", "--format", "parquet", "-o", "out.dat"]) == 0
    assert pl.read_parquet("out.dat").height == 42


def test_parser_choices_match_the_library():
    assert (_parser.OUTPUT_FORMATS, _parser.ORGANISMS) == (
        OUTPUT_FORMATS,
        proteins.ORGANISM_CHOICES,
    )


@pytest.mark.parametrize(
    ("flag", "expected"), [("", "1"), ("--no-ids", "1"), ("--ids", "patient-0")]
)
def test_training_ids_are_stored_only_on_request(tmp_path, monkeypatch, flag, expected):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_csv("train.csv", index=False)
    assert main(f"fit train.csv -o m.rawa --no-search {flag}".split()) == 0
    assert (b"patient-" in zipfile.ZipFile("m.rawa").read("model.json")) == (flag == "--ids")
    assert predict_table("m.rawa", TRAIN[:1], neighbours=1)["neighbour_1_id"][0] == expected


def test_landmark_model_counts_all_its_training_rows():
    predictor = BatchPredictor(fit_pipeline(X, Y, search=False, n_landmarks=5, standardize=True))
    rows = np.r_[X[:50].astype(np.float32), Q]
    assert predictor.count_training_rows(Dataset(rows, np.zeros(len(rows)))) == 50


def test_hashes_never_change():
    rows = np.array([[0.0, 1.5, np.nan], [-0.0, 1.5, -np.nan], [1.5, 0.0, np.nan]])
    assert hash_rows(rows).tolist() == [
        9576321355908266880,
        9576321355908266880,
        15520408300947910528,
    ]
    assert hash_sequences(["MKV"]).tolist() == [2239102370402748320]


def test_hashes_of_distinct_binary_rows_are_distinct():
    rows = (np.arange(2**14)[:, None] >> np.arange(14) & 1).astype(float)
    assert len(np.unique(hash_rows(rows))) == len(rows)
