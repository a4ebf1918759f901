"""Running psiblast, with each result cached so that an interrupted run resumes."""

import glob
import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from rawa_accel._utils.progress import track_progress
from rawa_accel.proteins._features.base import Source

_THRESHOLD_OPTIONS = ("-evalue", "0.001", "-inclusion_ethresh", "0.001")
# `-num_iterations 3` writes the PSSM that its last search started from, so that search is wasted.
# These options give the same PSSM from two searches, and the cache is named after the usual ones.
_ITERATION_OPTIONS = ("-num_iterations", "2", "-save_pssm_after_last_round", "-save_each_pssm")
_CACHE_KEY = ("-num_iterations", "3", *_THRESHOLD_OPTIONS)
_INFO = re.compile(
    r"Database: (.*?)\s+([\d,]+) sequences; ([\d,]+) total residues.*Volumes:\n(.*)", re.DOTALL
)
_HASHED_MIB = 256  # All of Swiss-Prot, and a sample from each volume of a larger database.


def list_database_files(name: str | os.PathLike[str]) -> list[Path]:
    """List a database's files. There are none if BLAST finds it by name, through $BLASTDB."""
    pattern = glob.escape(os.fspath(name))
    return [Path(file) for part in ("", ".[0-9]*") for file in glob.glob(f"{pattern}{part}.p??")]


class BlastDatabase:
    """A protein database that `makeblastdb` made."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        # BLAST splits a name at its spaces unless it is in quotation marks.
        self._database_arguments = ("-db", f'"{os.fspath(name)}"')
        error_message = (
            f"Cannot open the BLAST database {name}. Give its path without a suffix, or make one "
            "with: makeblastdb -dbtype prot -in FASTA."
        )
        info = _INFO.search(
            _run_command(
                ["blastdbcmd", *self._database_arguments, "-dbtype", "prot", "-info"], error_message
            )
        )
        if info is None:
            raise RuntimeError(error_message)
        title, sequences, residues, volume_list = info.groups()
        # By content, so that a copy or a rebuild is the same database.
        digest = hashlib.sha256(f"{sequences} {residues}".replace(",", "").encode())
        volumes = [line.strip() for line in volume_list.splitlines() if line.strip()]
        for volume in volumes:
            with open(f"{volume}.psq", "rb") as file:
                for _ in range(max(1, _HASHED_MIB // len(volumes))):
                    digest.update(file.read(2**20))
        # A database's title is by default the path of its FASTA file, and goes into model files.
        title = " ".join(re.sub(r"\S*[/\\]", "", title).split())
        self.source: Source = {
            "description": f"{title}: {sequences} sequences, {residues} residues",
            "digest": digest.hexdigest(),
        }

    def search(
        self, sequences: list[str], cache: Path, n_jobs: int, verbose: bool
    ) -> list[Path | None]:
        """Return the PSSM file of each sequence, or None if it has no hits."""
        version = _run_command(["psiblast", "-version"], "psiblast cannot run.").split()[1]
        directory = cache / _hash_parts(self.source["digest"], version, *_CACHE_KEY)[:16]
        directory.mkdir(parents=True, exist_ok=True)
        paths = {sequence: directory / f"{_hash_parts(sequence)}.pssm" for sequence in sequences}
        # The longest first, so that the run does not end waiting for one.
        missing = sorted((each for each in paths if not paths[each].exists()), key=len)[::-1]
        pool = ThreadPoolExecutor(n_jobs)
        try:
            jobs = [pool.submit(self._search_sequence, each, paths[each]) for each in missing]
            for job in track_progress(jobs, "psiblast", verbose):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return [paths[each] if paths[each].stat().st_size else None for each in sequences]

    def _search_sequence(self, sequence: str, path: Path) -> None:
        with TemporaryDirectory(dir=path.parent) as directory:
            stem = Path(directory, "pssm").absolute()
            outputs = ["-outfmt", "6", "-out_ascii_pssm", str(stem)]
            command = [
                "psiblast",
                *self._database_arguments,
                *_ITERATION_OPTIONS,
                *_THRESHOLD_OPTIONS,
                *outputs,
            ]
            hits = _run_command(command, "psiblast failed.", f">query\n{sequence}\n")
            # If the second search adds no hit, psiblast's own result is the first one's PSSM.
            first, second = stem.with_suffix(".1"), stem.with_suffix(".2")
            result = second if second.exists() and "Search has CONVERGED" not in hits else first
            result.touch()  # With no hits it writes nothing. An empty file remembers that.
            result.replace(path)


def _hash_parts(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _run_command(command: list[str], error_message: str, stdin: str = "") -> str:
    environment = {"BLAST_USAGE_REPORT": "false", **os.environ}  # Or each run calls NCBI.
    try:
        process = subprocess.run(
            command, input=stdin.encode(), capture_output=True, env=environment
        )
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{command[0]} is not installed. Run: apt install ncbi-blast+, or install BLAST+ from "
            "NCBI."
        ) from None
    if process.returncode:
        details = (
            " ".join(os.fsdecode(process.stderr).split())[-400:] or f"status {process.returncode}"
        )
        raise RuntimeError(f"{error_message} ({details})")
    return os.fsdecode(process.stdout).replace("\r", "")
