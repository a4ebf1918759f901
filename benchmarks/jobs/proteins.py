"""Protein features and the pretrained models."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import SkipTest

import numpy as np

from benchmarks.datasets import get_data_path, make_proteins, read_proteins
from benchmarks.esm_peer import make_transformers_embedder
from benchmarks.harness.accuracy import check_error
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import select_size, time_call
from benchmarks.jobs.commands import time_command

_ESM_MODEL = "facebook/esm2_t12_35M_UR50D"


def require_transformers():
    if find_spec("transformers") is None:
        raise SkipTest("needs the esm extra")


def write_fasta(path, sequences):
    Path(path).write_text("".join(f">P{i}\n{sequence}\n" for i, sequence in enumerate(sequences)))


def add_residue_rate(metrics, sequences):
    return metrics | {"residues_per_second": sum(map(len, sequences)) / metrics["seconds"]}


def compare_esm():
    from rawa_accel.proteins import ESM

    require_transformers()
    sequences = read_proteins("deeploc_test.fasta.gz")[0][::150]
    sequences = [sequence[:1022] for sequence in sequences]
    task = f"ESM-2 35M embeddings of {len(sequences)} proteins"
    embed = ESM(_ESM_MODEL, cache=False, device="cpu").fit().transform
    embed_with_peer = make_transformers_embedder(_ESM_MODEL)
    embed(sequences[:1])
    embed_with_peer(sequences[:1])
    actual, metrics = time_call(partial(embed, sequences), 0)
    expected, peer_metrics = time_call(partial(embed_with_peer, sequences), 0)
    error = check_error(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std(), 0.03)
    yield make_measurement(task, add_residue_rate(metrics, sequences), error=error)
    yield make_measurement(task, add_residue_rate(peer_metrics, sequences), "transformers")


def measure_pretrained_models():
    """Time each command with an empty cache of embeddings."""
    require_transformers()
    from huggingface_hub.constants import HF_HUB_CACHE

    os.environ.update(HF_HUB_CACHE=HF_HUB_CACHE, XDG_CACHE_HOME=str(Path("cache").absolute()))
    prokaryotes = read_proteins("gneg5.fasta")[0][:: select_size(30, 50)]
    Path("genomes").mkdir()
    write_fasta("genomes/a.faa", prokaryotes[::2])
    write_fasta("genomes/b.faa", prokaryotes[1::2])
    metrics = time_command("predict prokaryote genomes -o output/ --device cpu")
    task = f"`rawa predict prokaryote` on a directory, {sum(map(len, prokaryotes)):,} residues"
    yield make_measurement(task, metrics)
    eukaryotes = read_proteins("deeploc_test.fasta.gz")[0][:: select_size(120, 200)]
    write_fasta("c.faa", eukaryotes)
    for name in ("eukaryote", "eukaryote-multilabel"):
        metrics = time_command(f"predict {name} c.faa -o {name}.csv --device cpu")
        task = f"`rawa predict {name}`, {sum(map(len, eukaryotes)):,} residues"
        yield make_measurement(task, metrics)


def measure_sequence_commands():
    write_fasta("random.faa", make_proteins(5000))
    metrics = time_command("features random.faa -o features.parquet")
    yield make_measurement("`rawa features`, 5,000 random proteins", metrics)
    path = get_data_path("gneg5.fasta")
    Path("gneg5.fasta").symlink_to(path)
    metrics = time_command("fit gneg5.fasta -o model.rawa")
    yield make_measurement("`rawa fit`, 1,296 proteins in FASTA", metrics)
