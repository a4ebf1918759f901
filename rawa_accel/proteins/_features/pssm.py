"""Features from position-specific scoring matrices, and the reader of PSI-BLAST's PSSM files."""

import os
import re
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from joblib import effective_n_jobs

from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.files import get_cache_directory
from rawa_accel._utils.streams import StreamError, open_lines
from rawa_accel.proteins._features.base import (
    Extractor,
    FeatureBlock,
    Featurizer,
    Source,
    get_source_tag,
)
from rawa_accel.proteins._features.pseaac import (
    DEFAULT_LAGS,
    DEFAULT_WEIGHT,
    PseAAC,
    compute_pseaac,
)
from rawa_accel.proteins._features.psiblast import BlastDatabase, list_database_files
from rawa_accel.proteins._sequences import AMINO_ACIDS, Protein, list_id_aliases

_HEADER = re.compile(r"^[ \t]*((?:[A-Z][ \t]+){19}[A-Z])\b", re.MULTILINE)
# In the narrow layout a score of -10 or less touches the one before it.
_ROW = re.compile(r"^[ \t]*\d+[ \t]+([A-Z*])((?:[ \t]*+-?+\d++){20}).*", re.MULTILINE)
_FILE_NAME = re.compile(
    r"(.+?)(?:\.(?:fasta|faa|fa))?((?:[._](?:pssm|ascii|mat|txt))*)(?:\.(?:gz|bz2|xz))?", re.I
)
_SEQUENCE_FILE = re.compile(r".*\.(fasta|faa|fa)(\.(gz|bz2|xz))?", re.I)
_MAX_BYTES = 2**26
_UNSAFE_IN_NAMES = re.compile(r"[^\w.-]")

NO_FILE = "no PSSM file, so BLOSUM62 stood in"
NO_HITS = "no PSI-BLAST hits, so BLOSUM62 stood in"
# A few proteins may all be orphans, so missing hits are an error only among this many.
_MIN_SEARCH_COUNT = 20

PathName = str | os.PathLike[str]


def read_pssm(path: Path) -> tuple[str, HostArray]:
    """Return the residues, and their log-odds with the columns in alphabetical order."""
    content = bytearray()
    try:
        with open_lines(path, "latin-1") as chunks:
            for chunk in chunks:
                content += chunk
                if len(content) > _MAX_BYTES:
                    raise StreamError(f"It is larger than a PSSM's limit, {_MAX_BYTES >> 20} MiB.")
    except StreamError as error:
        raise ValueError(f"{path}: {error}") from error
    text = content.decode()
    header, rows = _HEADER.search(text), _ROW.findall(text)
    order = header[1].split() if header else []
    if sorted(order) != list(AMINO_ACIDS) or not rows:
        raise ValueError(f"{path} is not a PSSM as psiblast's -out_ascii_pssm writes it.")
    residues = "".join(residue for residue, _ in rows).rstrip("*")
    numbers = "".join(scores for _, scores in rows[: len(residues)]).replace("-", " -")
    return residues, np.fromstring(numbers, int, sep=" ").reshape(-1, 20)[:, np.argsort(order)]


def read_protein_pssm(protein: Protein, path: Path) -> HostArray:
    """Return the log-odds in `path`, after checking that its residues are the protein's."""
    residues, scores = read_pssm(path)
    sequence = protein.sequence
    if residues == sequence:
        return scores
    # BLAST's versions differ in what they write for a non-standard residue.
    pairs = enumerate(zip(sequence, residues, strict=False))
    mismatches = (
        i for i, (expected, actual) in pairs if expected != actual and expected in AMINO_ACIDS
    )
    if len(residues) != len(sequence):
        difference = f"it has {len(residues):,} residues, and the sequence has {len(sequence):,}"
    elif (i := next(mismatches, None)) is not None:
        difference = f"residue {i + 1:,} is {residues[i]}, and the sequence has {sequence[i]}"
    else:
        return scores
    name = protein.id or "this sequence"
    raise ValueError(
        f"{path} is not the PSSM of {name}: {difference}. Make it again, or remove it."
    )


class PssmDirectory:
    """Finds files by looking ids up in the directory's listing, so that an id is never a path."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise FileNotFoundError(f"There is no directory of PSSM files at {path}.")
        self._files: dict[str, list[str]] = defaultdict(list)
        self._path = path
        for name in sorted(os.listdir(path)):
            if (parts := _FILE_NAME.fullmatch(name)) and not _SEQUENCE_FILE.fullmatch(name):
                self._files[_UNSAFE_IN_NAMES.sub("_", parts[1])].append(name)

    def find_file(self, id_: str) -> Path | None:
        """Return the PSSM file named after `id_` or one of its aliases, if there is any."""
        for alias in list_id_aliases(id_):
            if names := self._files.get(_UNSAFE_IN_NAMES.sub("_", alias)):
                best = max(names, key=lambda name: (name.startswith(alias), "pssm" in name.lower()))
                return self._path / best
        return None


@dataclass(eq=False, repr=False)
class PSSMMean(Featurizer):
    """The mean over positions of each of the 20 log-odds columns of a PSI-BLAST PSSM.

    A sequence with no PSSM gets the mean of its BLOSUM62 rows, and a warning counts them.
    It is an error if most sequences have none. Give either `pssm_dir` or `blast_db`.

    Parameters
    ----------
    pssm_dir : path-like, optional
        A directory of files from `psiblast -out_ascii_pssm`, each named after its sequence's id or
        UniProt accession. The sequences then need ids.
    blast_db : path-like, optional
        A protein database to search with `psiblast`, twice at E = 0.001. The PSSM is the one that
        `psiblast -num_iterations 3` writes.
    cache_dir : path-like, optional
        Where the searches' results are kept. By default, in the user's cache directory.
    n_jobs : int, default=-1
        How many searches run at once. -1 is one for each core.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    source_ : dict or None
        The database's "description" and "digest". `transform` refuses any other database.
    """

    pssm_dir: PathName | None = None
    blast_db: PathName | None = None
    _: KW_ONLY
    cache_dir: PathName | None = None
    n_jobs: int | None = -1
    verbose: bool = False

    def _open_source(self) -> PssmDirectory | BlastDatabase:
        if self.pssm_dir is not None and self.blast_db is None:
            return PssmDirectory(Path(self.pssm_dir))
        if self.blast_db is not None and self.pssm_dir is None:
            return BlastDatabase(self.blast_db)
        raise ValueError(f"{type(self).__name__} needs exactly one of pssm_dir and blast_db.")

    def _identify_source(self) -> Source | None:
        provider = self._open_source()
        return provider.source if isinstance(provider, BlastDatabase) else None

    def _list_feature_names(self, source: Source | None) -> list[str]:
        return [f"pssm{get_source_tag(source)}_{acid}" for acid in AMINO_ACIDS]

    def _get_params_with_paths(self) -> dict[str, Any]:
        is_on_disk = self.blast_db is not None and list_database_files(self.blast_db)
        paths = {"pssm_dir": self.pssm_dir, "blast_db": self.blast_db if is_on_disk else None}
        return self.get_params() | {name: Path(path) for name, path in paths.items() if path}

    def _open_extractor(self) -> Extractor:
        provider, fitted_source = self._open_source(), getattr(self, "source_", None)
        if (
            isinstance(provider, BlastDatabase)
            and fitted_source
            and fitted_source["digest"] != provider.source["digest"]
        ):
            raise ValueError(
                "The model was fitted with another BLAST database "
                f"({fitted_source['description']}) than {self.blast_db} "
                f"({provider.source['description']}). Give that one, or fit again."
            )
        return partial(self._extract_features, provider)

    def _check_notes(self, note_counts: Counter[str]) -> None:
        total = note_counts.total()
        if 2 * note_counts[NO_FILE] > total:
            raise ValueError(
                f"{self.pssm_dir} has no PSSM file for {note_counts[NO_FILE]:,} of {total:,} "
                "sequences. Name each file after its sequence's id, as in P69905.pssm."
            )
        if total >= _MIN_SEARCH_COUNT and 2 * note_counts[NO_HITS] > total:
            raise ValueError(
                f"{note_counts[NO_HITS]:,} of {total:,} sequences have no hits in {self.blast_db}, "
                "and so no PSSM. Use a larger database, or other features."
            )

    def _extract_features(
        self, provider: PssmDirectory | BlastDatabase, proteins: list[Protein]
    ) -> FeatureBlock:
        if isinstance(provider, BlastDatabase):
            sequences, n_jobs = [each.sequence for each in proteins], effective_n_jobs(self.n_jobs)
            cache_directory = self.cache_dir or get_cache_directory("psiblast")
            with (
                nullcontext(cache_directory)
                if cache_directory
                else TemporaryDirectory() as directory
            ):
                paths = provider.search(sequences, Path(directory), n_jobs, self.verbose)
                return _compute_means(proteins, paths, NO_HITS)
        if any(protein.id is None for protein in proteins):
            raise ValueError(
                "Files in pssm_dir are found by id. Give Protein(id, sequence) tuples, Biopython "
                "records, or a Series of sequences indexed by id."
            )
        return _compute_means(
            proteins, [provider.find_file(protein.id or "") for protein in proteins], NO_FILE
        )


class PaperFeatures(PSSMMean):
    """The paper's 89 features: the 20 of `PSSMMean`, then the 69 of `PseAAC`.

    The parameters are those of `PSSMMean`. The two parts differ in scale, so standardise them.
    """

    def _list_feature_names(self, source: Source | None) -> list[str]:
        return [*super()._list_feature_names(source), *PseAAC().get_feature_names_out()]

    def _extract_features(
        self, provider: PssmDirectory | BlastDatabase, proteins: list[Protein]
    ) -> FeatureBlock:
        block = super()._extract_features(provider, proteins)
        pseaac = compute_pseaac(proteins, DEFAULT_LAGS, DEFAULT_WEIGHT)
        return replace(block, features=np.hstack([block.features, pseaac]))


def _compute_means(proteins: list[Protein], paths: list[Path | None], note: str) -> FeatureBlock:
    """Return each PSSM's column means, and `note` for each protein that has no PSSM."""
    means = [
        (_get_blosum62_rows(protein) if path is None else read_protein_pssm(protein, path)).mean(
            axis=0
        )
        for protein, path in zip(proteins, paths, strict=True)
    ]
    notes = [note if path is None else "" for path in paths]
    return FeatureBlock.from_features(np.array(means), notes)


def _get_blosum62_rows(protein: Protein) -> HostArray:
    return _load_blosum62()[np.frombuffer(protein.sequence.encode(), np.uint8)]


@cache
def _load_blosum62() -> HostArray:
    """Load a row for each ASCII code. Letters that the matrix lacks get the row of X."""
    from Bio.Align import substitution_matrices  # Slow to import, and seldom needed.

    matrix = substitution_matrices.load("BLOSUM62")
    letters = [letter if letter in matrix.alphabet else "X" for letter in map(chr, range(128))]
    return np.array([[matrix[letter, acid] for acid in AMINO_ACIDS] for letter in letters])
