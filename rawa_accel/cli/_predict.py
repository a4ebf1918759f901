"""`rawa predict`."""

import sys
from argparse import Namespace
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from rawa_accel._model_file.archive import find_model_path
from rawa_accel._utils.messages import format_names
from rawa_accel._utils.progress import track_rows
from rawa_accel._utils.streams import is_stream
from rawa_accel.cli._console import format_error, print_note, print_row_count, print_warning
from rawa_accel.cli._paths import (
    SEQUENCE_SUFFIXES,
    InputResult,
    OutputDirectory,
    expand_directories,
    get_output_names,
    is_directory_argument,
)
from rawa_accel.io import (
    TableError,
    build_frame,
    check_sequence_file,
    check_table_output,
    is_sequence_file,
    write_table,
)
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._inputs import InputOptions
from rawa_accel.pipeline._output import OutputBlock, OutputOptions, RecordCounts
from rawa_accel.pipeline._predict import TablePredictor, WrongKingdomError

_MAX_LISTED_ERRORS = 20


def run_predict(options: Namespace) -> None:
    """Predict each input, into one table or into a directory of tables."""
    inputs = InputOptions.from_mapping(vars(options))
    output_options = OutputOptions(
        min_confidence=options.min_confidence,
        neighbours=options.neighbours,
        top_k=options.top_k,
        keep_columns=options.keep_columns,
        organism=options.organism,
        residue_weights=options.residue_weights is not None,
    )
    model = BatchPredictor(options.model, options.backend, options.device)
    paths = expand_directories(options.data) if model.featurizer else options.data
    job = _Job(
        predictor=TablePredictor(model, inputs, output_options, print_warning),
        options=options,
        paths=paths,
        protected_paths=[find_model_path(options.model), *paths, *inputs.list_files()],
    )
    has_directory_input = paths != options.data
    if options.output and (
        is_directory_argument(options.output)
        or (has_directory_input and _is_bare_new_name(options.output, options.format))
    ):
        job.write_directory(Path(options.output))
    else:
        job.write_single_table(Path(options.output) if options.output else None)


def _is_bare_new_name(argument: str, output_format: str | None) -> bool:
    """Return whether `argument`, such as "results", reads as a directory to create."""
    path = Path(argument)
    return not (output_format or path.suffix or path.exists() or argument == "-")


@dataclass
class _Job:
    """One run of the command."""

    predictor: TablePredictor
    options: Namespace
    paths: list[Path]
    protected_paths: list[Path]
    """The files that no output may replace."""
    results: dict[Path, InputResult] = field(default_factory=dict)

    def write_single_table(self, output: Path | None) -> None:
        """Write the rows of all inputs to `output`, or to stdout."""
        self._check_outputs(output, self.options.residue_weights)
        valid_paths = self._validate_inputs(self.paths)
        with closing(self._predict_in_turn(valid_paths)) as blocks:
            row_count = self._write(blocks, output, self.options.residue_weights)
        if output:
            print_row_count(row_count, output)

    def write_directory(self, path: Path) -> None:
        """Write one table for each input that has no current one in `path`, and a summary."""
        directories = [each for each in self.options.data if each.is_dir()]
        names = dict(zip(self.paths, get_output_names(self.paths, directories), strict=True))
        directory = OutputDirectory(path, names, self.options)
        for input_path in self.paths:
            self._check_outputs(*directory.get_outputs(input_path), also_protected=input_path)
            if finished := directory.find_finished(input_path):
                self.results[input_path] = finished
        if self.results:
            print_note(f"Skipped {len(self.results):,} input(s) whose output is up to date.")
        pending = [each for each in self.paths if each not in self.results]
        for input_path in self._validate_inputs(pending):
            table, weights = directory.get_outputs(input_path)
            directory.record_started(table)
            try:
                with closing(self._predict_input(input_path, add_file_column=False)) as blocks:
                    self._write(blocks, table, weights)
            except (TableError, WrongKingdomError) as error:
                self._skip_or_raise(input_path, error)
            else:
                directory.record_finished(input_path, self.results[input_path])
        summary = directory.build_summary(self.results, self.predictor.model.classes)
        write_table(directory.summary_path, [summary], self.protected_paths)
        self._require_valid_input()
        table_count = sum(not result.error for result in self.results.values())
        print_note(f"{path} has {table_count:,} table(s), and their counts in summary.csv.")

    def _check_outputs(
        self, output: Path | None, weights: Path | None, also_protected: Path | None = None
    ) -> None:
        """Refuse now what could not be written after hours of work."""
        # Comparing each output with each input would take quadratic time, so that waits.
        protected = [also_protected] if also_protected else self.protected_paths
        if output and str(output) != "-":
            check_table_output(output, protected, self.options.format)
        if weights:
            check_table_output(weights, protected)
            if str(weights) == "-" or (output and weights.resolve() == output.resolve()):
                raise ValueError("--residue-weights needs a file of its own.")

    def _validate_inputs(self, paths: Sequence[Path]) -> list[Path]:
        """Return the valid `paths`. Every sequence file is parsed before any is embedded."""
        errors: dict[Path, Exception] = {}
        for path in paths:
            try:
                self._validate_input(path)
            except (OSError, TableError) as error:
                errors[path] = error
        if len(errors) > 1 and not self.options.skip_invalid_files:
            for failure in list(errors.values())[:_MAX_LISTED_ERRORS]:
                print_note(format_error(failure))
            raise ValueError(
                f"{len(errors):,} of {len(paths):,} inputs are invalid: "
                f"{format_names(map(str, errors))}. --skip-invalid-files leaves them out."
            )
        for path, failure in errors.items():
            self._skip_or_raise(path, failure)
        return [path for path in paths if path not in errors]

    def _validate_input(self, path: Path) -> None:
        if is_stream(path):
            return
        path.stat()
        if self.predictor.model.featurizer is None:
            return
        if path.is_file() and is_sequence_file(path, self.options.encoding):
            check_sequence_file(path, self.options.encoding)
            return
        try:
            self.predictor.check_first_record(path)
        except TableError as error:
            if not path.is_dir():
                raise
            suffixes = ", ".join(sorted(SEQUENCE_SUFFIXES))
            raise TableError(f"{path} has no sequence file ({suffixes}). {error}") from error

    def _skip_or_raise(self, path: Path, error: Exception) -> None:
        message = format_error(error)
        if self.options.skip_invalid_files:
            print_warning(f"Skipped {path}. {message}")
            self.results[path] = InputResult(error=message)
        elif len(self.paths) > 1:
            raise ValueError(f"{message} --skip-invalid-files leaves that input out.") from error
        else:
            raise error

    def _require_valid_input(self) -> None:
        if all(result.error for result in self.results.values()):
            raise ValueError("No input is valid.")

    def _predict_in_turn(self, paths: Iterable[Path]) -> Generator[OutputBlock]:
        """Yield the blocks of each input. One can be skipped only until it has yielded a block."""
        column_names = None
        for path in paths:
            with closing(self._predict_input(path, len(self.paths) > 1)) as blocks:
                try:
                    first = next(blocks)
                except (TableError, WrongKingdomError) as error:
                    self._skip_or_raise(path, error)
                    continue
                column_names = column_names or list(first.columns)
                if list(first.columns) != column_names:
                    raise ValueError(f"--keep-columns selects other columns in {path}.")
                yield first
                yield from blocks
        self._require_valid_input()

    def _predict_input(self, path: Path, add_file_column: bool) -> Generator[OutputBlock]:
        """Yield the blocks of one input, and then record and print its counts."""
        prefix = f"{path}: " if len(self.paths) > 1 else ""
        if prefix:
            print_note(f"[{self.paths.index(path) + 1:,}/{len(self.paths):,}] {path}")
        warn, report = partial(print_warning, prefix=prefix), partial(print_note, prefix=prefix)
        result = InputResult()
        with closing(self.predictor.predict(path, warn, report, add_file_column)) as blocks:
            for block in blocks:
                result.counts.add(block.counts)
                result.organism = block.organism or ""
                yield block
        self.results[path] = result
        self._print_counts(result.counts, prefix)

    def _print_counts(self, counts: RecordCounts, prefix: str) -> None:
        records = f"of {counts.total:,} records"
        if counts.unusable:
            print_warning(
                f"{counts.unusable:,} {records} have no label. Their notes say why.", prefix
            )
        if counts.withheld:
            print_note(f"{counts.withheld:,} {records} do not pass --min-confidence.", prefix)
        if counts.far:
            text = f"{counts.far:,} {records} are far from all training rows."
            if counts.far > counts.total / 2 and self.predictor.model.featurizer is None:
                text += " Check that their features have the same units."
            print_warning(text, prefix)

    def _write(
        self, blocks: Iterable[OutputBlock], output: Path | None, weights: Path | None
    ) -> int:
        """Write the predictions to `output`, and their residue weights to `weights` if given."""
        if self.options.verbose and (output or not sys.stdout.isatty()):
            blocks = track_rows(blocks, lambda block: block.counts.total)
        if weights is None:
            tables: Iterable[Any] = (block.columns for block in blocks)
        else:
            tables = _write_residue_weights(blocks, weights)
        return write_table(output, tables, self.protected_paths, self.options.format)


def _write_residue_weights(blocks: Iterable[OutputBlock], path: Path) -> Generator[dict[str, Any]]:
    """Yield each block's columns. The residue weights wait on disk, and are written at the end."""
    with TemporaryDirectory() as directory:
        parts: list[Path] = []
        for block in blocks:
            if block.residue_columns is not None:
                parts.append(Path(directory, f"{len(parts)}.parquet"))
                build_frame(block.residue_columns).write_parquet(parts[-1])
            yield block.columns
        if not parts:
            raise ValueError("--residue-weights needs sequences, but the input has none.")
        print_row_count(write_table(path, map(pl.read_parquet, parts), []), path)
