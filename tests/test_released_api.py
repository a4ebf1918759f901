"""The API that the manual of 0.2.0 documents. A removal needs an upgrade step in the changelog."""

import dataclasses
import inspect
import pkgutil
import re

import pytest

from rawa_accel.cli import main

# Parameters before the star may be passed by position.
PARAMETERS = {
    "RaWaClassifier": "gamma laziness steps regularization * reweight class_weight backend device "
    "precision random_state verbose kernel solver n_landmarks",
    "RaWaClassifier.calibrate": "scores y *",
    "RaWaClassifier.decision_function": "X *",
    "RaWaClassifier.fit": "X y sample_weight groups *",
    "RaWaClassifier.predict": "X *",
    "RaWaClassifier.predict_batches": "batches method *",
    "RaWaClassifier.predict_proba": "X *",
    "RaWaClassifier.save": "path *",
    "RaWaClassifierCV": "gamma laziness steps regularization * reweight class_weight backend "
    "device precision random_state verbose kernel cv scoring",
    "RaWaClassifierCV.decision_function": "X *",
    "RaWaClassifierCV.fit": "X y sample_weight groups *",
    "RaWaClassifierCV.predict": "X *",
    "RaWaClassifierCV.predict_batches": "batches method *",
    "RaWaClassifierCV.predict_proba": "X *",
    "RaWaClassifierCV.save": "path *",
    "RaWaClassifierCV.score": "X y sample_weight *",
    "RaWaClassifierCV.set_params": "*",
    "kernel_matrix": "X Z gamma * kernel backend device",
    "load": "path backend device *",
    "regularized_pinv": "K regularization * backend device",
    "transition_power": "K steps laziness * backend device",
    "cli.main": "arguments *",
    "datasets.load_yeast": "*",
    "evaluation.Evaluation.as_dict": "*",
    "evaluation.HeldOut.as_dict": "*",
    "evaluation.compute_metrics": "y predicted * classes groups",
    "evaluation.evaluate": "X y * groups protocol folds repeats svm curves scores standardize "
    "class_weight n_landmarks backend device random_state verbose",
    "evaluation.plots.plot_calibration": "evaluation *",
    "evaluation.plots.plot_confusion": "metrics *",
    "evaluation.plots.plot_cutoff": "model *",
    "evaluation.plots.plot_roc": "y models *",
    "evaluation.plots.plot_walk": "curves *",
    "evaluation.tables.class_table": "models *",
    "evaluation.tables.confusion_table": "metrics *",
    "evaluation.tables.parameter_table": "model *",
    "evaluation.tables.summary_table": "models *",
    "io.Dataset.row_names": "rows *",
    "io.Dataset.take": "rows *",
    "io.ReadOptions": "* label id groups ignore delimiter decimal header skip_rows encoding sheet "
    "columns unlabelled real_class labels title_label drop_unusable sequence more_files "
    "label_separator single_label subset kingdom evidence homology",
    "io.read_table": "path options labelled *",
    "pipeline.GradientProjection": "n_components * power backend device",
    "pipeline.GradientProjection.fit": "X y *",
    "pipeline.GradientProjection.transform": "X *",
    "pipeline.fit_pipeline": "data y * groups search standardize class_weight n_landmarks keep_ids "
    "backend device random_state verbose report warn",
    "pipeline.save_pipeline": "path pipeline *",
    "proteins.ESM": "model * n_terminus layers maximum precision flag_junk cache revision device "
    "verbose",
    "proteins.ESM.fit": "X y *",
    "proteins.ESM.fit_transform": "X y *",
    "proteins.ESM.get_feature_names_out": "input_features *",
    "proteins.ESM.notes": "X *",
    "proteins.ESM.transform": "X *",
    "proteins.PSSMMean": "pssm_dir blast_db * cache_dir n_jobs verbose",
    "proteins.PSSMMean.fit": "X y *",
    "proteins.PSSMMean.get_feature_names_out": "input_features *",
    "proteins.PSSMMean.notes": "X *",
    "proteins.PSSMMean.transform": "X *",
    "proteins.PaperFeatures": "pssm_dir blast_db * cache_dir n_jobs verbose",
    "proteins.PaperFeatures.fit": "X y *",
    "proteins.PaperFeatures.get_feature_names_out": "input_features *",
    "proteins.PaperFeatures.notes": "X *",
    "proteins.PaperFeatures.transform": "X *",
    "proteins.Protein": "id sequence *",
    "proteins.PseAAC": "lags weight *",
    "proteins.PseAAC.fit": "X y *",
    "proteins.PseAAC.get_feature_names_out": "input_features *",
    "proteins.PseAAC.notes": "X *",
    "proteins.PseAAC.transform": "X *",
    "proteins.homology_groups": "sequences * verbose",
    "proteins.load_ready_model": "name backend device *",
}
RESULT_ATTRIBUTES = {
    "evaluation.Evaluation": "protocol method y rawa svm curves calibration models",
    "evaluation.HeldOut": "name metrics predicted scores folds parameters seconds confidence "
    "fold_accuracies probabilities",
    "evaluation.Metrics": "classes sizes sensitivity precision specificity class_mcc confusion "
    "correct accuracy_interval jaccard micro_f1 macro_f1 mcc accuracies accuracy accuracy_sd "
    "balanced_accuracy",
    "evaluation.WalkCurves": "laziness steps accuracy fixed",
    "io.Dataset": "features labels ids groups schema contents warnings label_names notes "
    "has_homology_groups places",
    "evaluation.tables.TextTable": "header rows spans",
}
COMMAND_OPTIONS = {
    "fit": "backend blast-cache blast-db class-weight columns decimal delimiter device "
    "drop-unusable encoding esm-model evidence features groups header id ignore jobs kingdom "
    "label label-separator labels landmarks n-terminus no-header no-homology no-ids no-search "
    "no-standardise no-standardize output pssm-dir real-class seed sequence sheet single-label "
    "skip-rows standardise standardize subset threads title-label unlabeled unlabelled",
    "predict": "backend blast-cache blast-db decimal delimiter device encoding esm-model header id "
    "ignore jobs label min-confidence neighbors neighbours no-header output pssm-dir sequence "
    "sheet skip-rows threads",
    "evaluate": "backend blast-cache blast-db class-weight columns decimal delimiter device "
    "drop-unusable encoding esm-model evidence features folds groups header id ignore jobs json "
    "kingdom label label-separator labels landmarks model n-terminus no-header no-homology "
    "no-search no-standardise no-standardize no-svm paper predictions pssm-dir real-class repeats "
    "report seed sequence sheet single-label skip-rows standardise standardize subset svm threads "
    "title-label unlabeled unlabelled",
    "features": "backend blast-cache blast-db decimal delimiter device drop-unusable encoding "
    "esm-model evidence features groups header id jobs kingdom label label-separator labels "
    "n-terminus no-header no-homology output pssm-dir real-class sequence sheet skip-rows threads "
    "title-label",
    "demo": "backend device threads",
    "info": "threads",
}


def get_command_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"(?:^  |, )--([a-z][a-z-]*)", capsys.readouterr().out, re.MULTILINE))


@pytest.mark.parametrize("name", PARAMETERS)
def test_released_parameters_remain(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"rawa_accel.{name}")).parameters
    expected_positional, expected_keywords = (part.split() for part in PARAMETERS[name].split("*"))
    positional = [
        key
        for key, parameter in parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and key != "self"
    ]
    assert positional[: len(expected_positional)] == expected_positional
    assert set(expected_keywords) <= set(parameters)


@pytest.mark.parametrize("name", RESULT_ATTRIBUTES)
def test_released_result_attributes_remain(name):
    result_class = pkgutil.resolve_name(f"rawa_accel.{name}")
    attributes = set(dir(result_class))
    if dataclasses.is_dataclass(result_class):
        attributes |= {field.name for field in dataclasses.fields(result_class)}
    assert set(RESULT_ATTRIBUTES[name].split()) <= attributes


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_released_command_options_remain(command, capsys):
    assert set(COMMAND_OPTIONS[command].split()) <= get_command_options(command, capsys)
