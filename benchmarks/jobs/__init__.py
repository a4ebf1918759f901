"""The CPU jobs by name, most important first. `gpu.py` has those of `gpu_check.py`."""

from functools import partial

from benchmarks.harness.runner import Job
from benchmarks.jobs import commands, evaluation, fits, probabilities, proteins, search, stages


def _make_job(section, function, *arguments, **keywords):
    return Job(section, partial(function, *arguments, **keywords))


_make_svc_job = partial(_make_job, "svc", fits.compare_with_svc)
_make_landmark_job = partial(_make_job, "landmarks", fits.compare_landmark_fit)

JOBS = {
    "ridge": Job("kernel_ridge", fits.compare_with_kernel_ridge),
    "svc-letter": _make_svc_job("letter"),
    "svc-fashion-scaling": _make_svc_job("fashion", [1875, 3750, 7500, 15_000]),
    "svc-fashion": _make_svc_job("fashion", runs_command=True),
    "svc-shuttle": _make_svc_job("shuttle"),
    "svc-diamonds": _make_svc_job("diamonds"),
    "landmarks-2000": _make_landmark_job((200_000, 25), 2000, has_peers=True),
    "paper": Job("paper", evaluation.run_paper_protocol),
    "walk": Job("walk", evaluation.measure_walk_gain),
    "homology": Job("homology", evaluation.compare_homology_folds),
    "outliers": Job("outliers", probabilities.measure_outlier_notes),
    "landmarks-8000": _make_landmark_job((200_000, 25), 8000),
    "landmarks-fashion": _make_landmark_job(None, 5000),
    "calibration": Job("calibration", probabilities.measure_calibration_cost),
    "stages": Job("stages", stages.compare_stages),
    "search": Job("search", search.measure_searches),
    "probabilities": Job("probabilities", probabilities.compare_probabilities),
    "multilabel": Job("multilabel", probabilities.compare_multilabel),
    "commands-small": Job("commands", commands.measure_small_commands),
    "commands-mixed-small": _make_job("commands", commands.measure_mixed_table, 300, 1),
    "commands-mixed-large": _make_job("commands", commands.measure_mixed_table, 10_000, 10),
    "commands-fashion": Job("commands", commands.measure_fashion_commands),
    "proteins-esm": Job("proteins", proteins.compare_esm),
    "proteins-pretrained": Job("proteins", proteins.measure_pretrained_models),
    "proteins-commands": Job("proteins", proteins.measure_sequence_commands),
    "commands-streaming": Job("commands", commands.measure_streaming_prediction),
    "ridge-grid": Job("kernel_ridge", fits.measure_grid),
    "landmarks-million": _make_landmark_job((1_000_000, 32), 2000),
    "ridge-small-lambda": Job("kernel_ridge", fits.compare_at_small_regularization),
}
