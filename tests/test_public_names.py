"""What users may rely on. A removal from this file needs an upgrade step in the changelog."""

import pkgutil
import re
from importlib import import_module

import pytest

import rawa_accel
from tests.test_docs import MODULES, PAGES
from tests.test_released_api import COMMAND_OPTIONS, get_command_options

NAMES = {
    "": "RaWaClassifier RaWaClassifierCV kernel_matrix load regularized_pinv transition_power",
    ".cli": "main",
    ".datasets": "load_yeast",
    ".evaluation": "Evaluation HeldOut Metrics WalkCurves compute_metrics evaluate",
    ".evaluation.plots": "plot_calibration plot_confusion plot_cutoff plot_roc plot_walk",
    ".evaluation.tables": "TextTable class_table confusion_table parameter_table summary_table",
    ".io": "Dataset ReadOptions TableError TableSchema read_table",
    ".pipeline": "GradientProjection fit_pipeline predict_table save_pipeline",
    ".proteins": "ESM PSSMMean PaperFeatures Protein PseAAC homology_groups load_ready_model",
}
PUBLIC = {f"rawa_accel{module}": names.split() for module, names in NAMES.items()}
LOGGERS = {"rawa_accel.progress"}

MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)


def test_every_other_module_is_private():
    assert {name for name in ["rawa_accel", *MODULES] if "._" not in name} == set(PUBLIC)
    assert sum(not each.ispkg for each in pkgutil.iter_modules(rawa_accel.__path__)) < 3


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_just_its_pinned_names(name):
    module = import_module(name)
    assert sorted(module.__all__) == PUBLIC[name]
    assert [getattr(module, each).__name__ for each in module.__all__] == module.__all__


def test_every_name_that_the_manual_shows_is_pinned():
    pinned = {*PUBLIC, *(f"{module}.{name}" for module, names in PUBLIC.items() for name in names)}
    shown = set(re.findall(r"\brawa_accel(?:\.\w+)+", MANUAL))
    for module, names in re.findall(r"^from (rawa_accel\S*) import (.+)", MANUAL, re.M):
        shown |= {f"{module}.{name}" for name in names.split(", ")}
    assert len(shown) > 10
    assert {name for name in shown - pinned if "._" not in name} <= LOGGERS


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_the_manual_gives_a_command_only_options_that_it_has(command, capsys):
    uses = " ".join(re.findall(rf"\brawa {command} ([^`#|\n]*)", MANUAL))
    assert set(re.findall(r"--([a-z][a-z-]*)", uses)) <= get_command_options(command, capsys)
