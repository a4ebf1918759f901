"""Directories as inputs and as outputs.

The output directory of `rawa predict` has one table for each input, a summary, and a journal.
The journal lists the files that the command wrote there, so that it replaces no other file. A
finished table's entry has a fingerprint of all that decided it, and a rerun skips an input only
if that fingerprint is unchanged.
"""

import hashlib
import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rawa_accel import __version__
from rawa_accel._model_file.archive import find_model_path
from rawa_accel._utils.messages import escape_unprintable
from rawa_accel._utils.streams import is_stream
from rawa_accel.pipeline._output import RecordCounts

# Nucleotide files (.fna, .ffn) lie beside these in most annotation outputs, and are left out.
SEQUENCE_SUFFIXES = frozenset(
    {".aa", ".fa", ".faa", ".fas", ".fasta", ".pep"}
    | {".gb", ".gbf", ".gbff", ".gbk", ".genbank", ".gp", ".gpff"}
)
_COMPRESSION_SUFFIXES = frozenset({".bz2", ".gz", ".xz", ".zst"})
SUMMARY_NAME = "summary"

_JOURNAL_NAME = ".rawa-journal.jsonl"
_OPTIONS_WITHOUT_EFFECT = frozenset(
    {"backend", "blast_cache", "data", "device", "jobs", "model", "output"}
    | {"skip_invalid_files", "verbose"}
)


def is_directory_argument(argument: str) -> bool:
    """Return whether an output argument ends in a separator, or names an existing directory."""
    return argument.endswith(("/", os.sep)) or os.path.isdir(argument)


def create_output_directory(path: Path) -> None:
    """Create `path` and its parents, unless it exists."""
    if path.exists() and not path.is_dir():
        raise ValueError(f"The output directory {path} is a file. Give the output another name.")
    path.mkdir(parents=True, exist_ok=True)


def resolve_output(argument: str, input_path: Path, suffix: str) -> Path:
    """Return the output file: `argument` or, in that directory, one named after `input_path`."""
    if not is_directory_argument(argument):
        return Path(argument)
    create_output_directory(Path(argument))
    return Path(argument, _get_stem(input_path) + suffix)


def expand_directories(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory with the sequence files under it, if it has any."""
    expanded = []
    for path in paths:
        files = sorted(path.rglob("*")) if path.is_dir() else []
        files = [file for file in files if _is_sequence_file_name(file.relative_to(path))]
        expanded += [file for file in files if not file.is_dir()] or [path]
    return expanded


def _is_sequence_file_name(path: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.parts)
    return not is_hidden and _strip_compression(path).suffix.lower() in SEQUENCE_SUFFIXES


def _strip_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path


def _get_stem(path: Path) -> str:
    return "stdin" if str(path) == "-" else _strip_compression(path.absolute()).stem


def get_output_names(paths: Sequence[Path], directories: Sequence[Path]) -> list[str]:
    """Return a distinct name, without a suffix, for the output of each of `paths`.

    It is the input's stem, after any subdirectories of the input directory that it was found in.
    Inputs that would share it get their suffix too, and then their parent directory.
    """
    candidates = []
    for path in paths:
        root = next((each for each in directories if each in path.parents), path.parent)
        prefix = "".join(f"{part}_" for part in path.parent.relative_to(root).parts)
        parent_name = root.absolute().name
        stem, name = prefix + _get_stem(path), prefix + path.name
        candidates.append([stem, name, f"{parent_name}_{stem}", f"{parent_name}_{name}"])
    # Some file systems ignore case.
    counts = Counter(name.casefold() for names in candidates for name in set(names))
    counts[SUMMARY_NAME] += 1
    output_names = []
    for path, names in zip(paths, candidates, strict=True):
        if not (distinct := [name for name in names if counts[name.casefold()] == 1]):
            raise ValueError(f"{path} and another input would have the same output. Rename one.")
        output_names.append(distinct[0])
    return output_names


@dataclass
class InputResult:
    """What became of one input."""

    counts: RecordCounts = field(default_factory=RecordCounts)
    organism: str = ""
    error: str = ""
    """Why the input was skipped, if it was."""


class OutputDirectory:
    """The directory at `path`. `names` has each input's output name, without a suffix."""

    def __init__(self, path: Path, names: Mapping[Path, str], options: Namespace) -> None:
        create_output_directory(path)
        self.summary_path = path / f"{SUMMARY_NAME}.csv"
        self._path, self._names, self._options = path, names, options
        with find_model_path(options.model).open("rb") as file:
            model_digest = hashlib.file_digest(file, "sha256").hexdigest()
        settings = {k: v for k, v in vars(options).items() if k not in _OPTIONS_WITHOUT_EFFECT}
        self._settings = [__version__, model_digest, settings]
        self._entries = self._read_journal()
        # Taken before an input is read, so that a change during the run is noticed by the next.
        self._input_states = {each: _get_file_state(each) for each in names}
        for output in self.summary_path, *(self.get_outputs(each)[0] for each in names):
            if output.exists() and output.name not in self._entries:
                raise ValueError(
                    f"The output would overwrite {output}, which `rawa predict` did not write "
                    "there. Remove that file, or give another directory."
                )
        self.record_started(self.summary_path)

    def get_outputs(self, input_path: Path) -> tuple[Path, Path | None]:
        """Return the paths of an input's predictions, and of its residue weights if requested."""
        name, weights = self._names[input_path], self._options.residue_weights
        table = self._path / f"{name}.{self._options.format or 'csv'}"
        return table, weights and weights.with_name(f"{name}.{weights.name}")

    def find_finished(self, input_path: Path) -> InputResult | None:
        """Return the result of an earlier run on this input, if its outputs are still current."""
        table, weights = self.get_outputs(input_path)
        entry = self._entries.get(table.name, {})
        has_outputs = all(
            each.exists() and each.stat().st_size for each in (table, weights) if each
        )
        if self._input_states[input_path] is None or not has_outputs:
            return None
        if entry.get("fingerprint") != self._compute_fingerprint(input_path):
            return None
        counts = entry["counts"] | {"by_class": Counter(entry["counts"]["by_class"])}
        return InputResult(RecordCounts(**counts), entry["organism"])

    def record_started(self, output: Path) -> None:
        """Mark `output` as this command's file, and as not current, before it is written."""
        self._append_entry({"output": output.name})

    def record_finished(self, input_path: Path, result: InputResult) -> None:
        """Mark an input's table as current, once it is written."""
        self._append_entry(
            {
                "output": self.get_outputs(input_path)[0].name,
                "fingerprint": self._compute_fingerprint(input_path),
                "organism": result.organism,
                "counts": vars(result.counts),
            }
        )

    def _append_entry(self, entry: dict[str, Any]) -> None:
        with (self._path / _JOURNAL_NAME).open("a", encoding="utf-8") as journal:
            journal.write(f"\n{json.dumps(entry)}")  # The last line may have been cut short.

    def _read_journal(self) -> dict[str, dict[str, Any]]:
        """Return the last entry for each output's name."""
        path, entries = self._path / _JOURNAL_NAME, {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError, KeyError):
                entry = json.loads(line)
                entries[entry["output"]] = entry
        return entries

    def _compute_fingerprint(self, input_path: Path) -> str:
        content = [self._settings, input_path.name, self._input_states[input_path]]
        return hashlib.sha256(json.dumps(content, default=str, sort_keys=True).encode()).hexdigest()

    def build_summary(
        self, results: Mapping[Path, InputResult], classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return the columns of the summary, which has one row for each input."""
        rows = [results[path] for path in self._names]
        counts = [row.counts for row in rows]
        return {
            "file": [escape_unprintable(path) for path in self._names],
            "output": [
                "" if results[path].error else escape_unprintable(self.get_outputs(path)[0].name)
                for path in self._names
            ],
            "organism": [row.organism for row in rows],
            "records": np.array([each.total for each in counts]),
            "no_label": np.array([each.unusable + each.withheld for each in counts]),
            "far": np.array([each.far for each in counts]),
            **{f"n_{name}": np.array([each.by_class[name] for each in counts]) for name in classes},
            "note": [escape_unprintable(row.error) for row in rows],
        }


def _get_file_state(path: Path) -> tuple[int, int] | None:
    """Return a regular file's size and modification time, or None for any other path."""
    if is_stream(path) or not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
