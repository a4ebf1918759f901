"""Embeddings that are kept on disk: what is reused, what is not, and the store's bound."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rawa_accel.cli import main
from rawa_accel.proteins import ESM
from rawa_accel.proteins._esm import cache as cache_module
from rawa_accel.proteins._esm.cache import EmbeddingCache
from tests.proteins.samples import format_fasta, make_labelled_proteins, make_protein, needs_esm

WIDTH = 2048


@pytest.fixture(autouse=True)
def database_path(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "get_cache_directory", lambda name: tmp_path)
    return tmp_path / "rows.sqlite"


@pytest.fixture
def embedded_sequences(monkeypatch):
    """The sequences that have gone through the model."""
    from rawa_accel.proteins._esm.encoder import Encoder

    seen, features = [], Encoder._embed_batch

    def record(self, sequences, pooling):
        seen.extend(sequences)
        return features(self, sequences, pooling)

    monkeypatch.setattr(Encoder, "_embed_batch", record)
    return seen


def make_batch(*numbers):
    return [f"SEQUENCE{each}" for each in numbers], np.outer(numbers, np.ones(WIDTH, "f4"))


def read_numbers(numbers):
    rows = EmbeddingCache("recipe", True).read_rows(make_batch(*numbers)[0])
    return [int(row[0]) for row in rows.values()]


def write_batches(*batches):
    return EmbeddingCache("recipe", True).write_batches(batches)


def test_interrupted_write_stores_finished_batches(database_path):
    def batches():
        yield make_batch(1, 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        EmbeddingCache("recipe", True).write_batches(batches())
    assert read_numbers(range(5)) == [1, 2]
    assert b"SEQUENCE" not in database_path.read_bytes()


def test_rows_are_committed_periodically(monkeypatch):
    def batches():
        yield make_batch(1)
        assert read_numbers([1, 2]) == [1]
        yield make_batch(2)

    monkeypatch.setattr(cache_module, "_COMMIT_INTERVAL_SECONDS", -1)
    assert len(EmbeddingCache("recipe", True).write_batches(batches())) == 2


def test_full_cache_evicts_least_recently_used_rows(database_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_BYTES", 200_000)
    write_batches(make_batch(*range(15)))
    assert read_numbers([0]) == [0]
    assert len(write_batches(make_batch(*range(15, 30)))) == 15
    assert read_numbers([0, 1, 2, 15, 29]) == [0, 15, 29]
    assert len(write_batches(make_batch(*range(30, 200)))) == 170
    assert database_path.stat().st_size < 200_000 + 3 * 4 * WIDTH


def test_row_with_flipped_bit_is_a_cache_miss(database_path):
    write_batches(make_batch(1, 2))
    content = bytearray(database_path.read_bytes())
    content[content.index(np.float32(2).tobytes() * 100) + 3] ^= 0x20
    database_path.write_bytes(content)
    assert read_numbers([1, 2]) == [1]
    write_batches(make_batch(2))
    assert read_numbers([1, 2]) == [1, 2]


def test_concurrent_writers_store_all_rows():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_batches, [make_batch(each, each + 1) for each in range(12)]))
    assert read_numbers(range(13)) == list(range(13))


def test_corrupt_database_is_replaced(database_path, caplog):
    database_path.write_bytes(b"not a database" * 100)
    assert len(write_batches(make_batch(1))) == 1
    assert "is disabled for this run" in caplog.text
    write_batches(make_batch(2))
    assert read_numbers([1, 2]) == [2]


@needs_esm
def test_only_cache_misses_are_embedded(embedded_sequences, monkeypatch):
    from rawa_accel.proteins._esm import encoder as esm_encoder

    old, new = make_protein(30), make_protein(20)
    first = ESM(precision="float32").transform([old])
    assert_array_equal(ESM(precision="float32").transform([new, old.lower()])[1:], first)
    assert embedded_sequences == [old, new]
    for change in {"cache": False}, {"layers": [5]}, {"n_terminus": 5}, {"maximum": True}:
        ESM(precision="float32", **change).transform([old])
    monkeypatch.setattr(esm_encoder, "has_fast_bfloat16", lambda device: True)
    ESM().transform([old])
    assert embedded_sequences[2:] == [old] * 5


@needs_esm
def test_evaluate_after_fit_embeds_nothing(embedded_sequences, tmp_path):
    (train := tmp_path / "train.fasta").write_text(format_fasta(make_labelled_proteins(15)))
    options = [str(train), "--features", "esm", "--no-search"]
    assert main(["fit", *options, "-o", str(tmp_path / "model.rawa")]) == 0
    assert len(embedded_sequences) == 15
    assert main(["evaluate", *options]) == 0
    assert len(embedded_sequences) == 15
