"""Made-up proteins, and the files that describe them."""

import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest

ACIDS = "ACDEFGHIKLMNPQRSTVWY"
BLAST_ORDER = "ARNDCQEGHILKMFPSTWYV"
FAVOURITES = {"membrane": "LIVFW", "nucleus": "KRPSE", "secreted": "CGNDY"}

needs_blast = pytest.mark.skipif(not shutil.which("psiblast"), reason="needs ncbi-blast+")
# Not importorskip, which would make every worker import torch.
needs_esm = pytest.mark.skipif(not find_spec("transformers"), reason="needs the esm extra")


def make_protein(length, seed=0, enriched_residues=""):
    return "".join(np.random.default_rng(seed).choice(list(ACIDS + 4 * enriched_residues), length))


def make_labelled_proteins(count=24):
    """(id, label, sequence) triples whose classes differ in composition."""
    labels = [list(FAVOURITES)[row % 3] for row in range(count)]
    return [
        (f"P{i}", each, make_protein(70 + i, i, FAVOURITES[each])) for i, each in enumerate(labels)
    ]


def format_fasta(records):
    return "".join(f">{id_} {text}\n{sequence}\n" for id_, text, sequence in records)


def make_log_odds(sequence):
    """Log-odds in alphabetical order. Some are wide enough to touch in the narrow layout."""
    return np.random.default_rng(list(sequence.encode())).integers(-12, 12, (len(sequence), 20))


def format_pssm(sequence, width=4, tail="  0.39     0.01"):
    """What `psiblast -out_ascii_pssm` writes. Older versions have columns of width 3."""
    names = "".join(acid.rjust(size) for size in (width, 4) for acid in BLAST_ORDER)
    lines = ["", "Last position-specific scoring matrix computed", " " * 9 + names]
    for number, (residue, row) in enumerate(zip(sequence, make_log_odds(sequence), strict=True), 1):
        cells = "".join(f"{row[ACIDS.index(acid)]:{width}}" for acid in BLAST_ORDER)
        lines.append(f"{number:5} {residue}  {cells} {'   5' * 20}{tail}")
    return "\n".join([*lines, "", f"{'K':>23}{'Lambda':>15}", "PSI Gapped  0.0410  0.2670", ""])


def make_blast_database(directory, sequences):
    """Five homologues of each sequence, with a quarter of their residues drawn again."""
    rng, records = np.random.default_rng(0), []
    for sequence in sequences * 5:
        changed = rng.random(len(sequence)) < 0.25
        residues = np.where(changed, rng.choice(list(ACIDS), len(sequence)), list(sequence))
        records.append((f"h{len(records)}", "homologue", "".join(residues)))
    directory.mkdir(exist_ok=True)
    command = ["makeblastdb", "-dbtype", "prot", "-title", "homologues", "-out", "db"]
    text = format_fasta(records).encode()
    subprocess.run(command, input=text, cwd=directory, check=True, capture_output=True)
    return directory / "db"
