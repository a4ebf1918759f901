"""The commands and their options. Each option is stored under the name of its Python parameter."""

import codecs
import sys
from argparse import (
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rawa_accel import __version__
from rawa_accel._backends import CHOICES

_PURPOSE = """\
Predict where proteins lie in the cell, or classify the rows of any table.
RaWa is a fast kernel classifier, with calibrated probabilities, for CPUs and GPUs."""
_EXAMPLES = """\
examples:
  rawa predict eukaryote proteome.faa -o locations.csv   use a pretrained model
  rawa predict prokaryote genomes/ -o locations/         one table for each genome
  rawa fit labelled.csv -o model.rawa                    train on a table or FASTA
  rawa predict model.rawa new.csv -o labels.csv          label new rows with it
  rawa evaluate labelled.csv --report out                see how accurate it is

`rawa COMMAND --help` lists a command's options."""
_INPUT_HELP = "FASTA, a UniProt download or a table (text, Parquet, xlsx, HDF5...); - for stdin"
_NO_SEARCH_HELP = "default settings, with no tuning"
_MAX_NEIGHBOURS = 100
# These repeat two lists of the library, whose import would slow down --help.
OUTPUT_FORMATS = ("csv", "tsv", "parquet", "xlsx")
ORGANISMS = (
    "auto",
    "gram-negative",
    "gram-positive",
    "archaea",
    "plant",
    "animal",
    "fungus",
    "any",
)

_TABLE: dict[str, Any] = {"type": Path, "metavar": "TABLE"}
_DIRECTORY: dict[str, Any] = {"type": Path, "metavar": "DIR"}
_LIST: dict[str, Any] = {"action": "append", "default": [], "metavar": "LIST"}
_WORDS: dict[str, Any] = _LIST | {"metavar": "WORD"}
_MORE_FILES: dict[str, Any] = {"nargs": "*", "default": [], "type": Path, "metavar": "FASTA"}
_TRAINING_FLAGS = {
    "protocol": "--paper or --no-search",
    "n_landmarks": "--landmarks",
    "class_weight": "--class-weight",
    **{name: f"--{name}" for name in ("svm", "folds", "repeats", "standardize", "categorical")},
}
_IRREGULAR_FLAGS = {
    "n_landmarks": "--landmarks",
    "random_state": "--seed",
    "keep_ids": "--ids",
    "search=False": "--no-search",
    "protocol='defaults'": "--no-search",
    "header=False": "--no-header",
    "homology=False": "--no-homology",
    "svm=False": "--no-svm",
}


def parse_arguments(arguments: Sequence[str] | None) -> Namespace:
    """Parse `arguments`, or else those of the process. Exit with status 2 if they are invalid."""
    parser = ArgumentParser(
        "rawa", description=_PURPOSE, epilog=_EXAMPLES, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"rawa-accel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, configure in {
        "fit": _configure_fit,
        "predict": _configure_predict,
        "evaluate": _configure_evaluate,
        "features": _configure_features,
        "demo": _configure_demo,
        "info": _configure_info,
    }.items():
        command = commands.add_parser(name, help=configure.__doc__, description=configure.__doc__)
        configure(command)
        command.add_argument(
            "--threads", help="CPU cores to use (default: all)", **_accept_integers(1)
        )
    if not (sys.argv[1:] if arguments is None else arguments):
        parser.exit(2, parser.format_help())
    options = parser.parse_args(arguments)
    if str(vars(options).get("data")) == str(vars(options).get("labels")) == "-":
        parser.error("stdin can give the data or the labels, but not both")
    if options.command == "evaluate":
        _check_evaluation(options, commands.choices["evaluate"])
    return options


def _check_evaluation(options: Namespace, parser: ArgumentParser) -> None:
    if str(options.predictions) == "-":
        parser.error("--predictions needs a file's name, since the results go to stdout")
    for name, flag in _TRAINING_FLAGS.items() if options.model else ():
        if vars(options)[name] != parser.get_default(name):
            parser.error(f"{flag} is for training, but --model tests a model as it was saved")


def get_flags(options: Namespace) -> dict[str, str]:
    """Return the command's flag for each parameter that a message may name."""
    return {name: "--" + name.replace("_", "-") for name in vars(options)} | _IRREGULAR_FLAGS


def _configure_fit(parser: ArgumentParser) -> None:
    """Tune and train a model on a labelled table or FASTA file, and save it."""
    add = parser.add_argument
    add("-o", "--output", metavar="MODEL", required=True, help="such as model.rawa")
    add("--no-search", dest="search", action="store_false", help=_NO_SEARCH_HELP)
    ids = "keep the rows' ids in the model, for `predict --neighbours` (default: row numbers)"
    add("--ids", dest="keep_ids", action=BooleanOptionalAction, default=False, help=ids)
    _add_training(parser)


def _configure_predict(parser: ArgumentParser) -> None:
    """Label each record of a table, FASTA or GenBank file with a saved or pretrained model."""
    add = parser.add_argument
    model = "a file from `rawa fit` or `save`; or eukaryote, eukaryote-multilabel or prokaryote"
    add("model", type=Path, metavar="MODEL", help=model)
    data = "FASTA, GenBank, a directory of them, a UniProt download or a table; - for stdin"
    add("data", type=Path, nargs="+", metavar="INPUT", help=data)
    _add_output(parser, "; or DIR/, for one table an input")
    confidence = "give no label to a row that is far, flagged, or has a confidence under P"
    add("--min-confidence", type=_parse_probability, default=0.0, metavar="P", help=confidence)
    nearest = f"add each row's K nearest training rows, up to {_MAX_NEIGHBOURS}"
    add(
        "--neighbours",
        "--neighbors",
        default=0,
        help=nearest,
        **_accept_integers(0, _MAX_NEIGHBOURS, "K"),
    )
    top = "write the K most probable classes in place of all; 0 gives labels alone, and is faster"
    add("--top-k", help=top, **_accept_integers(0, metavar="K"))
    add("--keep-columns", help="input columns to copy to the output, as in gene,7-9", **_LIST)
    skip = "go on without an input that is empty, invalid or of the wrong kingdom"
    add("--skip-invalid-files", action="store_true", help=skip)
    _add_backend(parser)
    _add_table(parser, "known classes, to ignore", has_features=True)
    add = _add_sequences(parser, is_training=False)
    organism = "rules out the compartments that it lacks (default: auto, which infers it)"
    add("--organism", choices=ORGANISMS, default="auto", help=organism)
    add("--residue-weights", help="write the attention on each residue here", **_TABLE)


def _configure_evaluate(parser: ArgumentParser) -> None:
    """Estimate the accuracy on a labelled table or FASTA file, or test a saved model on it."""
    group = parser.add_mutually_exclusive_group()
    add = partial(group.add_argument, dest="protocol", action="store_const", default="nested")
    paper = "the paper's protocol, which is optimistic (default: tuning nested in the folds)"
    add("--paper", const="paper", help=paper)
    add("--no-search", const="defaults", help=_NO_SEARCH_HELP)
    add = partial(parser.add_argument)
    add("--model", type=Path, help="test this saved or pretrained model, and train nothing")
    add("--predictions", metavar="TABLE", help="write each row's held-out result here")
    add("--report", help="write tables and plots to DIR/report.html", **_DIRECTORY)
    add("--json", action="store_true", help="print the results as JSON")
    svm = "compare with an RBF SVM (default: with --paper or --report)"
    add("--svm", action=BooleanOptionalAction, help=svm)
    add("--folds", help="default: 5, or 10 with --paper", **_accept_integers(2))
    add("--repeats", default=1, help="shuffles (default: 1)", **_accept_integers(1))
    _add_training(parser)


def _configure_features(parser: ArgumentParser) -> None:
    """Compute the features of sequences once, as a table for the other commands."""
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="FASTA, or a table of sequences; - for stdin")
    add("more_files", help="further files; each can be one class", **_MORE_FILES)
    _add_output(parser, "")
    add("--labels", help="a table of ids and labels", **_TABLE)
    _add_sequences(parser, is_training=True)
    _add_backend(parser)
    _add_groups(_add_table(parser, "the classes, in DATA or in --labels", has_features=False))
    _add_labels(parser)


def _configure_demo(parser: ArgumentParser) -> None:
    """Train and test on the bundled yeast data, beside an RBF SVM."""
    _add_backend(parser)


def _configure_info(parser: ArgumentParser) -> None:
    """Describe a model, or else list the backends and devices and say why one cannot run."""
    parser.add_argument("model", type=Path, nargs="?", metavar="MODEL", help="saved or pretrained")


def _add_output(parser: ArgumentParser, alternative: str) -> None:
    # The value stays a string, since `Path` would drop the slash that marks a directory.
    suffixes = f".csv or .tsv, gzipped or not, .parquet or .xlsx{alternative} (default: stdout)"
    parser.add_argument("-o", "--output", metavar="TABLE", help=suffixes)
    parser.add_argument("--format", choices=OUTPUT_FORMATS, help="default: by the suffix, or csv")


def _add_training(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help=_INPUT_HELP)
    add("more_files", help="further files; each can be one class", **_MORE_FILES)
    labels = "ids and labels, if DATA has no labels; --label, --id and --groups then refer to it"
    add("--labels", help=labels, **_TABLE)
    add("--class-weight", choices=["balanced"], help="make each class count the same")
    scaling = "give each feature the same variance (default: if the search finds that better)"
    add("--standardize", "--standardise", action=BooleanOptionalAction, help=scaling)
    landmarks = "fit an approximate model on N rows, such as 4000; for 100,000 rows or more"
    add("--landmarks", dest="n_landmarks", help=landmarks, **_accept_integers(1))
    seed = "of the shuffles (default: 0)"
    add("--seed", dest="random_state", default=0, help=seed, **_accept_integers(0))
    _add_backend(parser)
    label = "the classes; A,B,C for several columns (default: the one so named, or else the last)"
    add = _add_table(parser, label, has_features=True)
    add("--columns", help="the features, as in 2-21 or first:last", **_LIST)
    categorical = (
        "features to one-hot encode, such as numeric codes (default: text with few values)"
    )
    add("--categorical", help=categorical, **_LIST)
    _add_groups(add)
    add = _add_labels(parser)
    unlabelled = "leave out rows with this label, as those marked 'unknown' are; may be repeated"
    add("--unlabelled", "--unlabeled", help=unlabelled, **_WORDS)
    add("--single-label", action="store_true", help="leave out the rows with several labels")
    subset = "the rows to use, if some are marked as a test set (default: train; test for --model)"
    add("--subset", choices=["train", "test", "all"], help=subset)
    _add_sequences(parser, is_training=True)


def _add_groups(add: Callable[..., Any]) -> None:
    groups = "rows of one group stay in one fold: a column, or a cluster file such as MMseqs2's"
    add("--groups", metavar="COLUMN|FILE", help=groups)
    homology = "let homologous sequences fall in different folds, which overstates the accuracy"
    add("--no-homology", dest="homology", action="store_false", help=homology)


def _add_labels(parser: ArgumentParser) -> Callable[..., Any]:
    """Add the options that say how text becomes labels, and return what adds to them."""
    add = parser.add_argument_group("labels").add_argument
    add("--real-class", help="this label, such as NA, is a class; may be repeated", **_WORDS)
    separator = "what stands between several labels, or 'none' (default: ';', ',' or '|')"
    add("--label-separator", metavar="MARK", help=separator)
    kingdom = "whose compartments UniProt's locations are mapped to (default: auto)"
    add("--kingdom", choices=["auto", "eukaryote", "prokaryote"], default="auto", help=kingdom)
    evidence = "which of UniProt's locations to keep (default: experimental, if there are enough)"
    add("--evidence", choices=["auto", "experimental", "any"], default="auto", help=evidence)
    return add


def _add_backend(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=CHOICES, default="auto", help="where to compute (default: auto)")
    add("--device", type=_parse_device, help="cpu, gpu, or such as gpu:1")


def _add_table(parser: ArgumentParser, label_help: str, has_features: bool) -> Callable[..., Any]:
    """Add the options that any table takes, and return what adds to those that name columns."""
    columns = parser.add_argument_group("columns", "A COLUMN is a name, or a position from 1.")
    columns.add_argument("--label", metavar="COLUMN", help=label_help)
    columns.add_argument("--id", metavar="COLUMN", help="the rows' names (default: detected)")
    columns.add_argument("--sequence", metavar="COLUMN", help="proteins (default: detected)")
    if has_features:
        ignore = "columns that are not features, as in mass,7-9; may be repeated"
        columns.add_argument("--ignore", help=ignore, **_LIST)
    text = parser.add_argument_group("reading tables", "Needed only when a message asks for one.")
    add = text.add_argument
    add("--delimiter", type=_parse_delimiter, help="one character, 'tab' or 'space'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--header", action=BooleanOptionalAction, help="whether a row names the columns")
    add("--skip-rows", default=0, help="lines above the table", **_accept_integers(0))
    add("--encoding", type=_parse_encoding, default="utf-8-sig", help="default: UTF-8")
    add("--sheet", metavar="NAME", help="of a workbook that has several")
    return columns.add_argument


def _add_sequences(parser: ArgumentParser, is_training: bool) -> Callable[..., Any]:
    """Add the options for the features of sequences, and return what adds to them."""
    group = parser.add_argument_group("sequences")
    add = group.add_argument
    if is_training:
        features = "esm is the most accurate (default: pseaac, or what the options below imply)"
        add("--features", choices=["pseaac", "paper", "esm"], help=features)
        terminus = "with esm, add the mean over the first N residues; 30 is recommended"
        add("--n-terminus", help=terminus, **_accept_integers(0))
        title = "word or rest (after the id), file, N (in id|a|b), KEY=, or a regular expression"
        add("--title-label", metavar="WHERE", help=title)
        unusable = "leave out records that have an invalid sequence or cell, or no label"
        add("--drop-unusable", action="store_true", help=unusable)
    source = group.add_mutually_exclusive_group()
    source.add_argument("--pssm-dir", help="PSI-BLAST ASCII files, named by id", **_DIRECTORY)
    source.add_argument("--blast-db", metavar="DB", help="run psiblast against this database")
    cache = "where psiblast's results are kept (default: the user's cache directory)"
    add("--blast-cache", help=cache, **_DIRECTORY)
    add("--jobs", help="psiblast runs at once (default: one a core)", **_accept_integers(1))
    add("--esm-model", metavar="NAME", help="a hub name or a directory (default: ESM-2 8M)")
    return add


def _parse_device(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _accept_integers(
    minimum: int, maximum: int | None = None, metavar: str = "N"
) -> dict[str, Any]:
    """Return the type and placeholder of an option that takes an integer."""

    def integer(text: str) -> int:  # argparse shows this name for a value of another type.
        value = int(text)
        if value < minimum or (maximum is not None and value > maximum):
            bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
            raise ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return {"type": integer, "metavar": metavar}


def _parse_probability(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"must be a number from 0 to 1, such as 0.8, not {text!r}")


def _parse_delimiter(text: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ArgumentTypeError(f"must be one character, 'tab' or 'space', not {text!r}")
    return delimiter


def _parse_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is not a known text encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
