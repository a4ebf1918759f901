"""The table of predictions, which `rawa predict` writes and `predict_table` returns."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from itertools import chain, islice, repeat, takewhile
from pathlib import Path
from typing import Any

import polars as pl

from rawa_accel import proteins
from rawa_accel._backends import Device
from rawa_accel._utils.messages import Message, escape_unprintable, get_message
from rawa_accel._utils.streams import is_stream
from rawa_accel._utils.threads import get_worker_count, map_ahead
from rawa_accel.io import Batch, SequenceRecord, build_frame, read_batches
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._inputs import FeatureExtractor, InputOptions, configure_saved_featurizer
from rawa_accel.pipeline._output import ColumnBuilder, OutputBlock, OutputOptions

Reporter = Callable[[str], object]

_BATCHES_AHEAD = 2
_MIN_TRUSTED_ESTIMATE, _COUNTED_BATCHES = 4000, 4


def _ignore(text: str) -> None:
    """Discard a message."""


class WrongKingdomError(ValueError):
    """A file's proteins come from an organism that the model does not serve."""


def predict_table(
    model: Any,
    data: Any,
    *,
    min_confidence: float = 0.0,
    neighbours: int = 0,
    top_k: int | None = None,
    keep_columns: str | Sequence[str] = (),
    organism: str | None = None,
    backend: str | None = None,
    device: Device = None,
    warn: Callable[[str], object] = warnings.warn,
    **options: Any,
) -> pl.DataFrame:
    """Return what `rawa predict` writes, as a Polars frame with one row for each input row.

    Parameters
    ----------
    model : path-like or fitted estimator
        A model file, the name of a pretrained model, or what `load` or `fit_pipeline` returned.
    data : path-like, list of paths, data frame, array-like or list of sequences
    min_confidence : float, default=0.0
        Above 0, a row gets no label if its confidence is lower, or if it is far or flagged.
    neighbours : int, default=0
        Add the id, label and distance of this many nearest training rows, up to 100.
    top_k : int, default=None
        Give this many most probable classes in place of the `p_` columns. With 0, give only the
        labels, which is faster.
    keep_columns : str or list of str, default=()
        Columns of `data` to copy to the result, as text.
    organism : str, default=None
        As in `load_ready_model`. None keeps the model's own. "auto" infers it from all of `data`,
        as the command does, so that a row's result then depends on the other rows.
    backend, device
        Where to predict, as in `RaWaClassifier`. By default, where a fitted estimator does.
    warn : callable
        Gets each warning.
    **options
        The command's options for reading, with `_` for `-`: `id`, `sheet`, `pssm_dir`...

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from rawa_accel import RaWaClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> predict_table(RaWaClassifier().fit(X, y), X, top_k=1).columns
    ['id', 'label', 'note', 'confidence', 'top_1_label', 'top_1_probability']
    """
    classifier = model[-1] if hasattr(model, "named_steps") else model
    if backend is None and device is None:
        device = getattr(classifier, "device", None)
        backend = getattr(classifier, "backend", None)
    columns = [keep_columns] if isinstance(keep_columns, str) else keep_columns
    table_predictor = TablePredictor(
        BatchPredictor(model, backend or "auto", device),
        InputOptions.from_keywords(device=device, **options),
        OutputOptions(min_confidence, neighbours, top_k, columns, organism),
        warn,
    )
    is_path_list = isinstance(data, list) and all(isinstance(each, os.PathLike) for each in data)
    inputs = data if is_path_list and data else [data]
    blocks = (
        block
        for each in inputs
        for block in table_predictor.predict(each, warn, add_file_column=len(inputs) > 1)
    )
    return pl.concat([build_frame(block.columns) for block in blocks], rechunk=True)


class TablePredictor:
    """Read inputs in batches, and turn each batch into a block of the output table.

    `warn` gets the warnings that concern no single input.
    """

    def __init__(
        self, model: BatchPredictor, inputs: InputOptions, output: OutputOptions, warn: Reporter
    ) -> None:
        self.model = model
        self._inputs, self._output, self._warn = inputs, output, warn
        self._columns = ColumnBuilder(model, output, warn)
        self._resolver = _create_organism_resolver(model, output)

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        for warning in configure_saved_featurizer(self.model.featurizer, self._inputs.features):
            self._warn(warning)
        return FeatureExtractor(self.model.featurizer)

    def predict(
        self,
        data: Any,
        warn: Reporter,
        report: Reporter = _ignore,
        add_file_column: bool = False,
    ) -> Generator[OutputBlock]:
        """Yield the blocks for `data`, a path or data in memory, in the order of its records.

        `warn` gets the warnings on this input, and `report` the organism that was inferred.
        """
        data = Path(data) if isinstance(data, str | os.PathLike) else data
        file_name = escape_unprintable(data) if add_file_column else None
        with closing(self._read(data, warn)) as reader:
            first = next(reader)
            items = chain([first], reader)
            if isinstance(first, SequenceRecord):
                yield from self._predict_sequences(data, items, warn, report, file_name)
            else:
                self._inputs.reject_sequence_options(_get_input_name(data))
                yield from self._predict_tables(data, items, file_name)

    def check_first_record(self, path: Path) -> None:
        """Raise if the start of the file at `path` cannot be read as input for the model."""
        with closing(self._read(path, _ignore)) as reader:
            next(reader)

    def _read(self, data: Any, warn: Reporter) -> Generator[Any]:
        return read_batches(
            data,
            self.model.schema,
            self._inputs.read,
            classes=self.model.classes,
            warn=warn,
            accepts_sequences=self.model.featurizer is not None,
            allow_missing=self.model.encoder is not None,
            keep_columns=self._output.keep_columns,
        )

    def _predict_sequences(
        self,
        data: Any,
        records: Iterable[SequenceRecord],
        warn: Reporter,
        report: Reporter,
        file_name: str | None,
    ) -> Iterator[OutputBlock]:
        sample_features = None
        if self._output.organism == "auto" and self.model.kingdom is not None:
            if isinstance(data, Path) and is_stream(data):  # A pipe can be read only once.
                records = list(records)
                sample_features = self._extract_sample(records.__iter__)
            else:
                sample_features = self._extract_sample(partial(self._read, data, _ignore))
        try:
            decision = self._resolver.decide(sample_features)
        except ValueError as error:
            message = Message("{0}: {1}", _get_input_name(data), get_message(error))
            raise WrongKingdomError(message) from error
        if decision.summary:
            report(decision.summary)
        for sequences in self._extractor.extract_batches(records, warn):
            yield self._columns.build_for_sequences(sequences, decision, file_name)

    def _extract_sample(self, read_records: Callable[[], Iterator[SequenceRecord]]) -> Any:
        """Return the features from which the organism is inferred, or None for too few records."""
        usable_count = sum(not record.error for record in read_records())
        if not (indices := set(self._resolver.select_sample(usable_count))):
            return None
        usable = (record for record in read_records() if not record.error)
        sample = [record for index, record in enumerate(usable) if index in indices]
        return self._extractor.extract(sample).batch.features

    def _predict_tables(
        self, data: Any, batches: Iterator[Batch], file_name: str | None
    ) -> Iterator[OutputBlock]:
        total_rows = _estimate_row_count(data, self.model.schema.feature_count)
        if total_rows is not None and total_rows < _MIN_TRUSTED_ESTIMATE:
            # A compressed file can hold many more rows, and their number selects the passes.
            first_batches = list(islice(batches, _COUNTED_BATCHES))
            total_rows = max(total_rows, sum(len(batch.ids) for batch in first_batches))
            batches = chain(first_batches, batches)
        build = partial(
            self._columns.build_for_table,
            decision=self._resolver and self._resolver.decide(None),
            file_name=file_name,
            total_rows=total_rows,
        )
        # A thread that waits for a pipe could not be interrupted.
        if (isinstance(data, Path) and is_stream(data)) or get_worker_count() == 1:
            yield from map(build, batches)
            return
        # Reading, predicting and writing overlap, so that no core is idle between two batches.
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(2) as workers:
            read = map_ahead(reader, lambda _: next(batches, None), repeat(None), _BATCHES_AHEAD)
            prefetched: Any = takewhile(bool, read)
            yield from map_ahead(workers, build, prefetched, _BATCHES_AHEAD)


def _create_organism_resolver(model: BatchPredictor, output: OutputOptions) -> Any:
    """Return the resolver of a sequence model, or None for a table model."""
    if model.features_record is not None:
        organism = output.organism or "any"
        return proteins.OrganismResolver(model.features_record, model.classes, organism)
    if output.organism not in (None, "auto", "any"):
        raise ValueError(Message("{organism} is for sequences, but the model takes a table."))
    return None


def _get_input_name(data: Any) -> object:
    return data if isinstance(data, Path) else "data"


def _estimate_row_count(data: Any, feature_count: int) -> int | None:
    """Return the size of `data`; for a file, at 8 bytes a number. None if it is unknown."""
    if not isinstance(data, Path):
        count = data.shape[0] if hasattr(data, "shape") else len(data)
        return count if isinstance(count, int) else None  # A Dask table's is lazy.
    if is_stream(data):
        return None
    files = data.rglob("*") if data.is_dir() else [data]
    return sum(file.stat().st_size for file in files) // (8 * feature_count)
