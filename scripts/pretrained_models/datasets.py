"""Readers of the public data sets, and homology folds and filters by MMseqs2."""

import csv
import gzip
import hashlib
import lzma
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Self

import numpy as np
from Bio.SeqIO.FastaIO import SimpleFastaParser
from sklearn.model_selection import StratifiedGroupKFold

from rawa_accel.proteins._esm.featurizer import crop_sequence
from rawa_accel.proteins._locations import COMPARTMENTS
from rawa_accel.proteins._organisms import GROUPS

FOLD_COUNT = 5
EUKARYOTE_CLASSES = sorted(COMPARTMENTS["eukaryote"])
_HOMOLOGY_OPTIONS = ["--min-seq-id", "0.3", "-c", "0.5"]

# seq2loc's other terms, such as "vesicles", belong to none of the ten compartments.
_SEQ2LOC_TERMS = {
    "Cell membrane": {"plasma-membrane"},
    "Cytoplasm": {
        "actin-filaments",
        "centrosome",
        "cytoskeleton",
        "cytosol",
        "microtubules",
    },
    "Endoplasmic reticulum": {"endoplasmic-reticulum"},
    "Extracellular": set(),
    "Golgi apparatus": {"golgi-apparatus"},
    "Lysosome/Vacuole": {"endosomes", "lysosomes"},
    "Mitochondrion": {"mitochondria"},
    "Nucleus": {
        "nuclear-bodies",
        "nuclear-membrane",
        "nuclear-speckles",
        "nucleoli",
        "nucleoli-fibrillar-center",
        "nucleoplasm",
    },
    "Peroxisome": {"peroxisomes"},
    "Plastid": {"plastid"},
}

# A protein belongs to the group of its nearest ancestor here. None leaves it out.
_GROUP_BY_TAXON = {
    "Bacteria": "gram-negative",
    "Negativicutes": "gram-negative",
    "Firmicutes": "gram-positive",
    "Actinobacteria": "gram-positive",
    "Tenericutes": "gram-positive",
    "Chloroflexi": None,
    "unclassified Bacteria": None,
    "Archaea": "archaea",
    "Eukaryota": "protist",
    "Viridiplantae": "plant",
    "Metazoa": "animal",
    "Fungi": "fungus",
}
_PSORTB_GROUPS = {"gramneg": "gram-negative", "grampos": "gram-positive", "archaea": "archaea"}
_ORGANISM_LENGTHS = range(60, 451)
_MAX_PER_GENUS = 25
# The two groups of bacteria are the hardest to tell apart.
_UNIPROT_GROUP_SIZES = dict.fromkeys(GROUPS, 240) | {"gram-negative": 600, "gram-positive": 600}
_PSORTB_GROUP_SIZES = dict.fromkeys(GROUPS, 120)


@dataclass(frozen=True)
class ProteinSet:
    """Labelled proteins. Each field has one entry for each."""

    ids: np.ndarray
    sequences: np.ndarray
    labels: np.ndarray
    """Class names, or a 0/1 matrix with the columns `EUKARYOTE_CLASSES`."""
    folds: np.ndarray

    @classmethod
    def from_rows(cls, rows: Iterable[tuple]) -> Self:
        """Build a set from (id, sequence, label, fold) tuples."""
        ids, sequences, labels, folds = zip(*rows, strict=True)
        return cls(np.array(ids), np.array(sequences, object), np.array(labels), np.array(folds))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_multilabel(self) -> bool:
        """Whether `labels` is a matrix."""
        return self.labels.ndim > 1

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the subset given by a boolean mask or by indices."""
        return type(self)(*(column[rows] for column in vars(self).values()))


def build_indicators(labels: np.ndarray) -> np.ndarray:
    """Return a `ProteinSet`'s labels as a 0/1 matrix, with the classes in sorted order."""
    return labels if labels.ndim > 1 else labels[:, None] == np.unique(labels)


def read_deeploc(path: Path) -> ProteinSet:
    """Read DeepLoc 1, with headers such as ">Q9H400 Cell.membrane"."""
    records = [(*header.split(), sequence) for header, sequence in _read_fasta(path)]
    return ProteinSet.from_rows(
        (id_, sequence, label.replace(".", " "), 0) for id_, label, sequence in records
    )


def read_hpa(path: Path) -> ProteinSet:
    """Read DeepLoc 2's Human Protein Atlas test set."""
    return ProteinSet.from_rows(
        (row["sid"], row["fasta"], [int(row.get(name, 0)) for name in EUKARYOTE_CLASSES], 0)
        for row in _read_csv(path)
    )


def read_deeplocpro(path: Path) -> ProteinSet:
    """Read DeepLocPro's proteins, in its own folds."""
    return ProteinSet.from_rows(
        (row["accession"], row["sequence"], row["label"], int(row["fold"]))
        for row in _read_csv(path)
    )


def read_seq2loc(path: Path, deeploc: ProteinSet) -> ProteinSet:
    """Merge seq2loc's UniProt set, which has no Extracellular label, with `deeploc`."""
    sequences, locations = {}, defaultdict(set)
    for row in _read_csv(path):
        id_, terms = row["uniprot_id"], set(row["level1"].split(";"))
        locations[id_] = {name for name, known in _SEQ2LOC_TERMS.items() if terms & known}
        if locations[id_]:
            sequences[id_] = row["sequence"]
    for id_, sequence, label in zip(deeploc.ids, deeploc.sequences, deeploc.labels, strict=True):
        sequences[id_] = sequence
        locations[id_].add(label)
    return ProteinSet.from_rows(
        (id_, sequence, [int(name in locations[id_]) for name in EUKARYOTE_CLASSES], 0)
        for id_, sequence in sequences.items()
    )


def read_psortb(directory: Path) -> tuple[ProteinSet, dict[str, str]]:
    """Read the distinct proteins of PSORTb's three overlapping files that have one location.

    Also returns the organism group of each sequence for which the files imply one.
    """
    locations, groups = defaultdict(set), defaultdict(set)
    for name, group in _PSORTB_GROUPS.items():
        for header, text in _read_fasta(directory / name / "sclblast"):
            sequence = text.upper().replace("^", "")
            locations[sequence].update(re.findall(r"\[(.*?)\]", header)[0].split(","))
            groups[sequence].add(group)
    proteins = ProteinSet.from_rows(
        (hash_sequence(sequence), sequence, *names, 0)
        for sequence, names in locations.items()
        if len(names) == 1
    )
    for names in groups.values():
        if names == {"archaea", "gram-positive"}:  # The archaeal file borrows these.
            names.remove("archaea")
    return proteins, {sequence: min(names) for sequence, names in groups.items() if len(names) == 1}


def read_organisms(uniprot: Path, taxonomy: Path, psortb: Path) -> ProteinSet:
    """Sample proteins labelled by organism group. The id is the genus, which a fold keeps whole.

    Parameters
    ----------
    uniprot : Path
        FASTA with UniProt's headers.
    taxonomy : Path
        The directory with NCBI's names.dmp and nodes.dmp.
    psortb : Path
        PSORTb's directory. It adds exported proteins, whose labels depend most on the group.
    """
    group_by_genus = _map_genera(taxonomy)
    candidates = []
    for header, sequence in _read_fasta(uniprot):
        genus = re.search(r"OS=(?:Candidatus )?\W*(\w+)", header)[1]
        if group_by_genus.get(genus) and not re.search("virus|phage|Fragment", header):
            candidates.append((genus, sequence, group_by_genus[genus]))
    proteins, group_by_sequence = read_psortb(psortb)
    exported = [
        (id_, sequence, group_by_sequence[sequence])
        for id_, sequence, label in zip(*list(vars(proteins).values())[:3], strict=True)
        if sequence in group_by_sequence and label != "Cytoplasmic"
    ]
    rows = [
        *_sample_groups(candidates, _UNIPROT_GROUP_SIZES),
        *_sample_groups(exported, _PSORTB_GROUP_SIZES),
    ]
    return ProteinSet.from_rows((*row, int(hash_sequence(row[0]), 16) % FOLD_COUNT) for row in rows)


def _sample_groups(rows: list[tuple[str, str, str]], sizes: dict[str, int]) -> Iterator[tuple]:
    counts: Counter[str] = Counter()
    for genus, sequence, group in sorted(rows, key=lambda row: hash_sequence(row[1])):
        is_full = counts[group] >= sizes[group] or counts[genus] >= _MAX_PER_GENUS
        if len(sequence) in _ORGANISM_LENGTHS and not is_full:
            counts.update([genus, group])
            yield genus, sequence, group


def _map_genera(taxonomy: Path) -> dict[str, str | None]:
    """Map each genus to its organism group. A name that two groups share maps to None."""
    parents, genera, names = {}, [], {}
    with open(taxonomy / "nodes.dmp") as file:
        for taxon, parent, rank, _ in (line.split("\t|\t", 3) for line in file):
            parents[taxon] = parent
            if rank == "genus":
                genera.append(taxon)
    with open(taxonomy / "names.dmp") as file:
        for taxon, name, _ in (line.split("\t|\t", 2) for line in file if "scientific n" in line):
            names[taxon] = name
    groups: dict[str, str | None] = {}
    for genus in genera:
        taxon = parents[genus]
        while names[taxon] not in _GROUP_BY_TAXON and parents[taxon] != taxon:
            taxon = parents[taxon]
        name, group = names[genus].removeprefix("Candidatus "), _GROUP_BY_TAXON.get(names[taxon])
        groups[name] = group if groups.get(name, group) == group else None
    return groups


def assign_homology_folds(proteins: ProteinSet) -> ProteinSet:
    """Assign stratified folds that keep each MMseqs2 cluster at 30% identity together."""
    pairs = _run_mmseqs("easy-cluster", "result_cluster.tsv", proteins.sequences)
    clusters = np.empty(len(proteins), int)
    clusters[pairs[:, 1]] = pairs[:, 0]
    strata = proteins.labels
    if strata.ndim > 1:
        strata = (strata / strata.sum(axis=0)).argmax(axis=1)  # The rarest label of each row.
    folds = np.empty(len(proteins), int)
    splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    for fold, (_, test_rows) in enumerate(splitter.split(strata, strata, clusters)):
        folds[test_rows] = fold
    return replace(proteins, folds=folds)


def remove_homologues(proteins: ProteinSet, test_sequences: Sequence[str]) -> ProteinSet:
    """Drop each protein that aligns to a test sequence at 30% identity over half of both."""
    options = ["--format-output", "query,target"]
    pairs = _run_mmseqs(
        "easy-search", "result", test_sequences, proteins.sequences, options=options
    )
    is_homologue = np.isin(np.arange(len(proteins)), pairs[:, 1])
    return proteins.select_rows(
        ~is_homologue & ~find_duplicates(proteins.sequences, test_sequences)
    )


def find_duplicates(sequences: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Return whether each of `sequences` is among `others`."""
    known = set(others)
    return np.array([each in known for each in sequences])


def sample_by_length(proteins: ProteinSet, sample_length: int) -> ProteinSet:
    """Keep a protein with probability `sample_length` / the number of residues that ESM reads.

    Embedding the sample then costs about `sample_length` residues for each of `proteins`. A larger
    sample contains every smaller one.
    """
    quantiles = np.array([int(hash_sequence(each), 16) / 2**128 for each in proteins.sequences])
    lengths = np.array([len(crop_sequence(each)) for each in proteins.sequences])
    return proteins.select_rows(quantiles * lengths < sample_length)


def _run_mmseqs(
    command: str, output_name: str, *inputs: Sequence[str], options: Iterable[str] = ()
) -> np.ndarray:
    """Run MMseqs2 and return the pairs of row indices in its output."""
    with TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.fasta") for index in range(len(inputs))]
        for path, sequences in zip(paths, inputs, strict=True):
            path.write_text("".join(f">{i}\n{each}\n" for i, each in enumerate(sequences)))
        arguments = ["mmseqs", command, *paths, "result", "tmp", *_HOMOLOGY_OPTIONS, *options]
        subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        return np.loadtxt(Path(directory, output_name), int, ndmin=2)


def hash_sequence(sequence: str) -> str:
    """Return a key that identifies a sequence and orders sequences pseudo-randomly."""
    return hashlib.sha256(sequence.encode()).hexdigest()[:32]


def _read_fasta(path: Path) -> list[tuple[str, str]]:
    with _open_text(path) as file:
        return list(SimpleFastaParser(file))


def _read_csv(path: Path) -> list[dict[str, str]]:
    with _open_text(path) as file:
        return list(csv.DictReader(file))


def _open_text(path: Path) -> IO[str]:
    return {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix, open)(path, "rt")
