"""`rawa evaluate`, and `rawa demo`, which evaluates on the bundled data."""

import json
import textwrap
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path

from rawa_accel._utils.messages import escape_unprintable
from rawa_accel.cli._console import print_note, print_warning, spell_flags
from rawa_accel.cli._paths import resolve_output
from rawa_accel.datasets import load_yeast
from rawa_accel.evaluation import Evaluation, evaluate, tables
from rawa_accel.evaluation._held_out import evaluate_saved_model, match_class_names
from rawa_accel.evaluation._protocols import evaluate_dataset
from rawa_accel.evaluation._results import iterate_prediction_blocks
from rawa_accel.io import Dataset, check_output, check_table_output, write_table
from rawa_accel.pipeline._fit import Trainer
from rawa_accel.pipeline._groups import group_related_rows
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._inputs import InputOptions
from rawa_accel.pipeline._labels import describe_dataset
from rawa_accel.pipeline._training_set import read_training_set

_MAX_PRINTED_CONFUSION_CLASSES = 30
_LINE_WIDTH = 88


def run_evaluate(options: Namespace) -> None:
    """Print an evaluation, and write the requested report and predictions."""
    if options.predictions:
        options.predictions = resolve_output(options.predictions, Path("predictions"), ".csv")
    inputs = InputOptions.from_mapping(vars(options))
    input_paths = [options.data, *inputs.list_files(), *filter(None, [options.model])]
    report_path = options.report and _prepare_report_path(options.report, input_paths)
    if options.predictions:
        check_table_output(options.predictions, input_paths)
    result, data, notes = (_test_model if options.model else _cross_validate)(options, inputs)
    # A closed pipe (`| head`) or a failed write must not cost the other outputs.
    with ExitStack() as outputs:
        if report_path:
            outputs.callback(_write_report, report_path, result, options.data.name, notes)
        if options.predictions:
            outputs.callback(_write_predictions, options.predictions, result, data)
        if options.json:
            shape = {"rows": data.features.shape[0], "features": data.features.shape[1]}
            print(json.dumps(result.as_dict() | shape, indent=2, allow_nan=False))
        else:
            print(*_format_sections(result), sep="\n\n")


def _test_model(options: Namespace, inputs: InputOptions) -> tuple[Evaluation, Dataset, list[str]]:
    predictor = BatchPredictor(options.model, options.backend, options.device)
    data, _ = read_training_set(options.data, inputs, saved=predictor)
    data = match_class_names(data, predictor.classes)
    # Without a schema, the summary omits the encoding that a fit on these rows would choose.
    notes = _print_summary(replace(data, schema=None), data.warnings)
    return evaluate_saved_model(predictor, data, options.model.name), data, notes


def _cross_validate(
    options: Namespace, inputs: InputOptions
) -> tuple[Evaluation, Dataset, list[str]]:
    trainer = Trainer(**{field.name: getattr(options, field.name) for field in fields(Trainer)})
    data = group_related_rows(read_training_set(options.data, inputs)[0], strict=True)
    notes = _print_summary(data, trainer.get_warnings(data))
    has_report = options.report is not None
    default_svm = has_report or options.protocol == "paper"
    result = evaluate_dataset(
        data,
        trainer,
        protocol=options.protocol,
        folds=options.folds,
        repeats=options.repeats,
        svm=default_svm if options.svm is None else options.svm,
        curves=has_report,
        scores=has_report or options.predictions is not None,
    )
    return result, data, notes


def _print_summary(data: Dataset, warnings: list[str]) -> list[str]:
    """Print what was read and `warnings` to stderr, and return those lines for the report."""
    notes = describe_dataset(data)
    for note in notes:
        print_note(note)
    for warning in warnings:
        print_warning(warning)
    return [*map(spell_flags, notes), *(f"Warning: {spell_flags(text)}" for text in warnings)]


def _prepare_report_path(output_directory: Path, input_paths: list[Path]) -> Path:
    """Create `output_directory` now, so that no result is lost to a mistyped path."""
    if output_directory.is_file():
        raise ValueError(f"--report takes a directory, but {output_directory} is a file.")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot write a report in {output_directory}: {error.strerror}.") from error
    path = output_directory / "report.html"
    check_output(path, input_paths)
    return path


def _write_report(path: Path, result: Evaluation, title: str, notes: list[str]) -> None:
    from rawa_accel.evaluation.plots import write_report  # matplotlib is slow to import.

    write_report(path, result, title, notes)
    print_note(f"Wrote {path}.")


def _write_predictions(path: Path, result: Evaluation, data: Dataset) -> None:
    row_count = write_table(path, iterate_prediction_blocks(result, data), [])
    print_note(f"Wrote {row_count:,} rows to {path}.")


def _format_sections(result: Evaluation) -> list[object]:
    models, metrics = result.models, result.rawa.metrics
    sections = [
        textwrap.fill(escape_unprintable(result.method), _LINE_WIDTH),
        tables.class_table(models),
    ]
    if not metrics.is_multilabel and len(metrics.classes) <= _MAX_PRINTED_CONFUSION_CLASSES:
        suffix = ", summed over the repeats" if len(metrics.correct) > 1 else ""
        sections.append(f"RaWa's confusion matrix{suffix}\n{tables.confusion_table(metrics)}")
    sections += [tables.parameter_table(model) for model in models if model.parameters]
    sections.append(tables.summary_table(models))
    return [*sections, *map(escape_unprintable, tables.describe_unpredicted_classes(models))]


def run_demo(options: Namespace) -> None:
    """Compare RaWa with an SVM on the yeast data."""
    X, y = load_yeast()
    where = {"backend": options.backend, "device": options.device}
    evaluation = evaluate(X, y, protocol="defaults", folds=10, svm=True, scores=False, **where)
    print(f"UCI yeast (Horton & Nakai, CC BY 4.0): {len(X):,} proteins, {X.shape[1]} features")
    sections = tables.class_table(evaluation.models), tables.summary_table(evaluation.models)
    print(evaluation.method, *sections, sep="\n\n")
