"""The user's options for reading an input, and the featurizer that they configure."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rawa_accel import proteins
from rawa_accel._backends import Device
from rawa_accel._utils.checks import check_choice
from rawa_accel._utils.messages import make_error
from rawa_accel.io import Batch, ReadOptions, SequenceRecord

OPTIONS_BY_FEATURES = {
    "pseaac": (),
    "paper": ("pssm_dir", "blast_db", "blast_cache", "jobs"),
    "esm": ("esm_model", "n_terminus"),
}
"""Each kind of protein features, and the options that belong to it."""

if TYPE_CHECKING:
    from rawa_accel.proteins import FeatureBlock, Featurizer

_MAX_BATCH_RECORDS = 1024
_MAX_BATCH_RESIDUES = 2_000_000
_PARAMETER_BY_OPTION = {"blast_cache": "cache_dir", "jobs": "n_jobs", "esm_model": "model"}


@dataclass(frozen=True)
class FeatureOptions:
    """How sequences become features. Each field is a command-line option."""

    features: str | None = None
    pssm_dir: str | Path | None = None
    blast_db: str | None = None
    blast_cache: str | Path | None = None
    jobs: int | None = None
    esm_model: str | None = None
    n_terminus: int | None = None
    device: Device = None
    verbose: bool = False

    def get_given(self) -> dict[str, Any]:
        """Return the options in `OPTIONS_BY_FEATURES` that are not None."""
        names = [name for names in OPTIONS_BY_FEATURES.values() for name in names]
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class InputOptions:
    """The options for reading an input, and those for the features of its sequences."""

    read: ReadOptions = field(default_factory=ReadOptions)
    features: FeatureOptions = field(default_factory=FeatureOptions)

    @classmethod
    def from_keywords(cls, **options: Any) -> Self:
        """Sort `options` into the two records. An unknown name raises a `TypeError`."""
        names = [each.name for each in fields(FeatureOptions) if each.name in options]
        features = FeatureOptions(**{name: options.pop(name) for name in names})
        return cls(ReadOptions(**options), features)

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> Self:
        """Take the input options from `options`, which may hold others too."""
        names = [each.name for each in (*fields(ReadOptions), *fields(FeatureOptions))]
        return cls.from_keywords(**{name: options[name] for name in names if name in options})

    def list_files(self) -> list[Path]:
        """Return the existing paths that the options name, which no output may overwrite."""
        read, features = self.read, self.features
        paths = [*read.more_files, read.labels, read.clusters]
        paths += [features.pssm_dir, features.esm_model]
        if features.blast_db:
            paths += [features.blast_db, *proteins.list_database_files(features.blast_db)]
        return [Path(path) for path in paths if path and Path(path).exists()]

    def reject_sequence_options(self, input_name: object) -> None:
        """Raise if an option for sequences was given, since `input_name` is a feature table."""
        options = {"features": self.features.features, "title_label": self.read.title_label}
        for name, value in (options | self.features.get_given()).items():
            if value:
                template = " is for sequences, but {0} is read as a table of features."
                raise make_error(ValueError, f"{{{name}}}{template}", input_name)


def create_featurizer(options: FeatureOptions) -> "Featurizer":
    """Return a fitted featurizer of the kind that `options` name or imply."""
    given = options.get_given().keys()
    implied = (kind for kind, names in OPTIONS_BY_FEATURES.items() if given & names)
    kind = options.features or next(implied, "pseaac")
    check_choice("features", kind, *OPTIONS_BY_FEATURES)
    class_name = {"pseaac": "PseAAC", "paper": "PaperFeatures", "esm": "ESM"}[kind]
    return _apply_options(getattr(proteins, class_name)(), options).fit()


def configure_saved_featurizer(featurizer: "Featurizer", options: FeatureOptions) -> list[str]:
    """Point a model's featurizer at the sources that `options` name, and return any warnings."""
    if options.features or options.n_terminus is not None:
        template = "The model has its own features, so leave out {features} and {n_terminus}."
        raise make_error(ValueError, template)
    _apply_options(featurizer, options)
    if hasattr(featurizer, "blast_db") and bool(featurizer.source_) == bool(options.pssm_dir):
        return [
            "Files of PSSMs do not name their BLAST database. The predictions hold only if the "
            "training set's PSSMs came from the same one."
        ]
    return []


def _apply_options(featurizer: "Featurizer", options: FeatureOptions) -> "Featurizer":
    parameters, changes = featurizer.get_params(), {}
    for option, value in options.get_given().items():
        name = _PARAMETER_BY_OPTION.get(option, option)
        if name not in parameters:
            template = f"{{{option}}} does not apply: the features are {type(featurizer).__name__}."
            raise make_error(ValueError, template)
        changes[name] = value
    if "blast_db" in parameters:
        # A saved `pssm_dir` is the training set's, which has no files for new proteins.
        database = None if options.pssm_dir else options.blast_db or parameters["blast_db"]
        if not (options.pssm_dir or database):
            template = "The paper's features need PSSMs. Give {pssm_dir} or {blast_db}."
            raise make_error(ValueError, template)
        changes |= {"pssm_dir": options.pssm_dir, "blast_db": database}
    runtime = {"device": options.device, "verbose": options.verbose}
    return featurizer.set_params(**changes, **{k: v for k, v in runtime.items() if k in parameters})


def describe_featurizer(featurizer: "Featurizer") -> str:
    """Return text such as "69 features: PseAAC"."""
    count, source = len(featurizer.get_feature_names_out()), featurizer.source_
    origin = f" ({source['description']})" if source else ""
    return f"{count:,} features: {type(featurizer).__name__}{origin}"


@dataclass(frozen=True)
class SequenceBatch:
    """Consecutive records, with the features of the usable ones."""

    records: list[SequenceRecord]
    batch: Batch
    block: "FeatureBlock | None"
    """None if no record is usable."""

    @property
    def usable_records(self) -> list[SequenceRecord]:
        return [record for record in self.records if not record.error]


class FeatureExtractor:
    """A featurizer whose weights or database stay open for any number of records."""

    def __init__(self, featurizer: "Featurizer") -> None:
        self._featurizer = featurizer
        self._extract = featurizer._open_extractor()
        self._feature_count = len(featurizer.get_feature_names_out())

    def extract(self, records: list[SequenceRecord]) -> SequenceBatch:
        """Compute the features of `records`. An unusable record's error becomes its note."""
        usable = [proteins.Protein(each.id, each.sequence) for each in records if not each.error]
        block = self._extract(usable) if usable else None
        features = block.features if block else np.empty((0, self._feature_count))
        usable_notes = iter(block.notes if block else ())
        batch = Batch(
            ids=[record.id for record in records],
            features=features,
            notes=[record.error or next(usable_notes) for record in records],
            usable=np.array([not record.error for record in records]),
        )
        return SequenceBatch(records, batch, block)

    def extract_batches(
        self, records: Iterable[SequenceRecord], warn: Callable[[str], object]
    ) -> Iterator[SequenceBatch]:
        """Yield the features of `records` in batches, and then warn of each kind of note."""
        note_counts: Counter[str] = Counter()
        for batch_records in _batch_records(records):
            result = self.extract(batch_records)
            note_counts.update(result.block.notes if result.block else ())
            yield result
        self._featurizer._check_notes(note_counts)
        for note, count in note_counts.items():
            if note:
                warn(f"{count:,} sequence(s): {note}.")


def _batch_records(records: Iterable[SequenceRecord]) -> Iterator[list[SequenceRecord]]:
    batch: list[SequenceRecord] = []
    residue_count = 0
    for record in records:
        batch.append(record)
        residue_count += len(record.sequence)
        if len(batch) >= _MAX_BATCH_RECORDS or residue_count >= _MAX_BATCH_RESIDUES:
            yield batch
            batch = []
            residue_count = 0
    if batch:
        yield batch
