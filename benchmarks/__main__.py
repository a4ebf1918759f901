"""Run the benchmarks, save their result as JSON, and generate the report and its plot.

A run resumes the saved result: it skips the jobs that have passed, unless they are named. With
`--output docs` it also rewrites the README's table.
"""

import argparse
import fnmatch
import os
import sys
import time
from math import inf
from pathlib import Path

from benchmarks.datasets import DATA_VARIABLE
from benchmarks.harness import report, results
from benchmarks.harness.runner import report_gemm_rate, run_job
from benchmarks.harness.timer import TINY_VARIABLE
from benchmarks.jobs import JOBS
from benchmarks.peers import ONEDAL_VARIABLE

_MIN_JOB_SECONDS = 5


def match_names(parser, patterns, names):
    """Return the `names` that match any of the glob `patterns`, in their own order."""
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no job matches {pattern!r}. The jobs are: {', '.join(names)}.")
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def run_before_deadline(job, deadline, timeout=inf):
    """Run `job` for at most `timeout` seconds, and not past the monotonic time `deadline`."""
    remaining_seconds = deadline - time.monotonic()
    if remaining_seconds < _MIN_JOB_SECONDS:
        result = {"status": "skipped", "reason": "the time budget was spent", "seconds": 0}
        result |= {"measurements": [], "log": ""}
    else:
        result = run_job(job.function, min(timeout, remaining_seconds))
    return {"section": job.section} | results.describe_sources() | result


def probe_gemm_rate():
    """Return the GFLOP/s of a new process, since this one may have loaded an overridden BLAS."""
    (measurement,) = run_job(report_gemm_rate, inf)["measurements"]
    return measurement["gflops"]


def print_result(name, result):
    print(f"{name}: {result['status']} in {result['seconds']} s. {result['reason']}".rstrip())
    for measurement in result["measurements"]:
        label = f"{measurement['task']} | {measurement['implementation']}"
        print(f"    {label}: {report.format_metrics(measurement)}")
    if result["status"] not in ("passed", "skipped"):
        print(result["log"][-2000:], file=sys.stderr)
    sys.stdout.flush()


def build_parser():
    epilog = f"Jobs, in order: {', '.join(JOBS)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="JOB", help="names, or patterns such as 'landmarks-*'")
    add("--output", type=Path, default=Path(".benchmarks"), help="directory (default: .benchmarks)")
    add("--data", type=Path, help="the directory with letter.csv and the protein files")
    add("--onedal-python", type=Path, help="an interpreter that has scikit-learn-intelex")
    add("--budget", type=float, default=inf, help="stop after this many seconds")
    add("--timeout", type=float, default=420, help="the limit for one job (default: 420 s)")
    add("--restart", action="store_true", help="discard the saved result")
    add("--report-only", action="store_true", help="generate the report from the saved result")
    add("--tiny", action="store_true", help="run on a few rows, to test the jobs")
    return parser


def configure_environment(options):
    results.remove_blas_overrides()
    for name, path in {DATA_VARIABLE: options.data, ONEDAL_VARIABLE: options.onedal_python}.items():
        if path is not None:
            if not path.exists():
                raise FileNotFoundError(f"{path} does not exist.")
            os.environ[name] = str(path.absolute())
    if options.tiny:
        os.environ[TINY_VARIABLE] = "1"


def run_jobs(names, saved, path, budget, timeout):
    """Run the jobs `names`, updating `saved` and the file `path`. Return whether all succeeded."""
    deadline, has_failed = time.monotonic() + budget, False
    for name in names:
        result = run_before_deadline(JOBS[name], deadline, timeout)
        if result["measurements"]:
            result["gemm_gflops"] = probe_gemm_rate()
        print_result(name, result)
        has_failed |= result["status"] in ("failed", "crashed")
        del result["log"]  # It contains local paths.
        if result["status"] != "skipped" or not saved["jobs"].get(name, {}).get("measurements"):
            jobs = saved["jobs"] | {name: result}
            saved["jobs"] = {name: jobs[name] for name in JOBS if name in jobs}
            results.write_results(saved, path)
    return not has_failed


def main(arguments=None):
    parser = build_parser()
    options = parser.parse_args(arguments)
    names = match_names(parser, options.patterns or ["*"], JOBS)
    path, has_succeeded = options.output / report.RESULTS_NAME, True
    try:
        if options.report_only:
            saved = results.read_results(path)
        else:
            configure_environment(options)
            is_resumed = path.exists() and not options.restart
            saved = results.resume_results(path) if is_resumed else results.create_results()
            options.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    if not options.report_only:
        passed = {name for name, job in saved["jobs"].items() if job["status"] == "passed"}
        pending = [name for name in names if options.patterns or name not in passed]
        has_succeeded = run_jobs(pending, saved, path, options.budget, options.timeout)
    path.with_suffix(".md").write_text(report.render_page(options.output), "utf-8")
    report.draw_plot(saved, options.output / report.PLOT_NAME)
    if options.output.resolve() == report.README.parent / "docs":
        report.README.write_text(report.render_readme(saved), "utf-8")
    print(f"Wrote {path.with_suffix('.md')}")
    return int(not has_succeeded)


if __name__ == "__main__":
    sys.exit(main())
