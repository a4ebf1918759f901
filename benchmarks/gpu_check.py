"""Run the GPU tests and benchmarks from a checkout, in under 8 minutes, and report them as JSON.

Each job is a process with a time limit, and a failure does not stop the rest. The exit status is 1
if a job failed or timed out. A missed speed target is only reported.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

if not __package__:  # When run as a script, import from the checkout and not from this directory.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.__main__ import match_names, print_result, run_before_deadline
from benchmarks.harness import report, results
from benchmarks.harness.runner import RAWA, Job
from benchmarks.harness.timer import TINY_VARIABLE
from benchmarks.jobs import gpu

# A job's name is a key of this table and a library, such as "predict-cupy".
FUNCTIONS = {
    "tests": gpu.run_tests,
    "memcheck": partial(gpu.run_sanitizer, "memcheck"),
    "racecheck": partial(gpu.run_sanitizer, "racecheck"),
    "predict": gpu.measure_prediction,
    "fit": gpu.measure_fit,
    "cholesky": partial(gpu.measure_fit, widths=[89], solver="cholesky"),
    "million": partial(gpu.measure_fit, size=1_000_000, widths=[16]),
    "landmarks": gpu.measure_landmark_fit,
    "scaling": gpu.measure_scaling,
    "search": gpu.measure_search,
    "esm": gpu.measure_esm,
    "plain-predict": gpu.measure_peer_prediction,
    "plain-fit": gpu.measure_peer_fit,
}
# Timeouts in seconds, most important job first. They add up to more than the default budget.
TEST_TIMEOUTS = dict.fromkeys(
    ["tests-cupy", "tests-jax", "tests-torch", "memcheck-cupy", "racecheck-cupy"], 110
)
BENCHMARK_TIMEOUTS = {
    "predict-cupy": 70,
    **dict.fromkeys(["fit-cupy", "scaling-cupy", "cholesky-cupy"], 40),
    **dict.fromkeys(["plain-predict-cupy", "plain-predict-torch", "plain-predict-jax"], 60),
    **dict.fromkeys(["plain-fit-cupy", "plain-fit-torch"], 40),
    "million-cupy": 150,
    "landmarks-cupy": 50,
    "search-cupy": 40,
    **dict.fromkeys(["fit-torch", "fit-jax"], 60),
    **dict.fromkeys(["predict-torch", "predict-jax", "plain-predict-pykeops"], 100),
    "esm-transformers": 70,
    **dict.fromkeys(["cholesky-jax", "landmarks-jax", "search-jax", "search-torch"], 60),
}
# For the CuPy backend on an H100: the task, a metric, its bound, and the speed-up over plain code.
TARGETS = [
    (gpu.get_predict_task(8), "pairs_per_second", 1e12, 5),
    (gpu.get_predict_task(89), "pairs_per_second", 8e11, 1.8),
    (gpu.get_predict_task(320), "pairs_per_second", 1.4e11, 2),
    (gpu.get_predict_task(1024), "pairs_per_second", 6e10, 3),
    (gpu.get_fit_task(89), "seconds", 0.35, 3),
    (gpu.get_fit_task(1024), "seconds", 0.8, 2),
    (gpu.get_fit_task(16, 1_000_000), "seconds", 120, None),
]


def make_job(name):
    function_name, library = name.rsplit("-", 1)
    return Job("gpu", partial(gpu.run_on_library, FUNCTIONS[function_name], library))


def evaluate_targets(saved):
    """Yield a record for each target whose task is among the `saved` results."""
    tasks = report.group_measurements(saved)["gpu"]
    for task, metric, bound, min_speed_up in TARGETS:
        if own := tasks[task].get(RAWA):
            is_met = own[metric] <= bound if metric == "seconds" else own[metric] >= bound
            yield {
                "name": f"{task}: {metric}",
                "value": own[metric],
                "target": bound,
                "met": is_met,
            }
            if peers := [peer for name, peer in tasks[task].items() if not name.startswith(RAWA)]:
                speed_up = min(peer["seconds"] for peer in peers) / own["seconds"]
                record = {"name": f"{task}: speed-up", "value": speed_up, "target": min_speed_up}
                yield record | {"met": speed_up >= min_speed_up}


def scale_timeouts(names, budget):
    """Return the timeouts of the jobs `names`, scaled up if they would not fill `budget`."""
    # The tests run concurrently.
    total = max((TEST_TIMEOUTS.get(name, 0) for name in names), default=0)
    total += sum(BENCHMARK_TIMEOUTS.get(name, 0) for name in names)
    timeouts = TEST_TIMEOUTS | BENCHMARK_TIMEOUTS
    return {name: max(1, budget / total) * timeouts[name] for name in names}


def build_parser():
    epilog = f"Jobs: {', '.join(TEST_TIMEOUTS | BENCHMARK_TIMEOUTS)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="JOB", help="names, or patterns such as '*-cupy'")
    add("--out", type=Path, default=results.ROOT / ".benchmarks" / report.GPU_RESULTS_NAME)
    add("--budget", type=float, default=460, help="total seconds (default: 460)")
    add("--tiny", action="store_true", help="test this script on the CPU")
    return parser


def main(arguments=None):
    parser = build_parser()
    options = parser.parse_args(arguments)
    names = match_names(parser, options.patterns or ["*"], TEST_TIMEOUTS | BENCHMARK_TIMEOUTS)
    if options.tiny:
        os.environ[TINY_VARIABLE] = "1"
    results.remove_blas_overrides()
    deadline, timeouts = time.monotonic() + options.budget, scale_timeouts(names, options.budget)
    saved = results.create_results() | {"targets": []}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(saved["machine"]["gpu"] or "No GPU")

    def run_named_job(name):
        return name, run_before_deadline(make_job(name), deadline, timeouts[name])

    def save_result(name, result):
        if result["status"] == "passed":  # Of a test run, only the summary is of interest.
            last_line = result["log"].strip().rpartition("\n")[2]
            result["log"] = last_line if name in TEST_TIMEOUTS else ""
        saved["jobs"][name] = result
        saved["targets"] = [] if options.tiny else list(evaluate_targets(saved))
        results.write_results(saved, options.out)
        print_result(name, result)

    # Untimed jobs can share the GPU, and they fill CuPy's cache of compiled kernels.
    with ThreadPoolExecutor(1 if options.tiny else 4) as pool:
        for item in pool.map(run_named_job, [name for name in names if name in TEST_TIMEOUTS]):
            save_result(*item)
    for name in names:
        if name in BENCHMARK_TIMEOUTS:
            save_result(*run_named_job(name))
    for target in saved["targets"]:
        verdict = "met" if target["met"] else "MISSED"
        print(f"{target['name']} {target['value']:.3g}; target {target['target']:g}: {verdict}")
    return int(any(job["status"] not in ("passed", "skipped") for job in saved["jobs"].values()))


if __name__ == "__main__":
    sys.exit(main())
