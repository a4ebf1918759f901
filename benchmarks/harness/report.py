"""The Markdown page, the README's table and the plot of time against n, from a saved result."""

import re
from collections import ChainMap, defaultdict
from pathlib import Path
from statistics import median

from benchmarks.harness.results import ROOT, read_results
from benchmarks.harness.runner import RAWA

RESULTS_NAME = "benchmarks.json"
GPU_RESULTS_NAME = "gpu_check.json"
PLOT_NAME = "benchmarks.png"
README = ROOT / "README.md"
_TEMPLATE = Path(__file__).with_name("report.md")
_NOT_MEASURED = "Not measured."
_PLOTTED_TASK = re.compile(r"(Fit|Predict) Fashion-MNIST, n = ([\d,]+)")
_PLOT_COLOURS = ["#0072B2", "#D55E00", "#555555", "#009E73", "#CC79A7", "#E69F00"]
_README_TABLE = re.compile(r"(?s)(?<=<!-- benchmarks -->\n).*(?=\n<!-- /benchmarks -->)")
# The README's rows: the task, and its description there.
_README_TASKS = {
    "Fit 10,000 × 89": "Fit 10,000 rows × 89 features",
    "Predict 20,000 rows with that model": "Predict 20,000 rows with that model",
    "Fit Fashion-MNIST, n = 15,000": "Fit 15,000 Fashion-MNIST images",
    "Fit Fashion-MNIST, n = 60,000": "Fit all 60,000",
    "Predict Fashion-MNIST, n = 60,000": "Predict 10,000 images with that model",
    "Fit letter, n = 16,000": "Fit 16,000 rows of letter",
    "Fit Shuttle, n = 43,500": "Fit 43,500 rows of Shuttle",
    "Predict Shuttle, n = 43,500": "Predict 14,500 rows with that model",
    "Fit diamonds, n = 43,940": "Fit 43,940 rows of diamonds",
    "Fit 200,000 × 25 on 2,000 landmarks": "Fit 200,000 rows on 2,000 landmarks",
    "The paper's protocol on yeast": "Search the paper's 1,860 settings on yeast (SVC: 72)",
}


def format_number(value):
    """Format `value` with two significant digits, or as an integer from 10."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"


def format_seconds(seconds):
    return (
        f"{format_number(1000 * seconds)} ms" if seconds < 0.0995 else f"{format_number(seconds)} s"
    )


# The metrics that a cell shows, in this order.
_METRIC_FORMATS = {
    "seconds": format_seconds,
    "residues_per_second": "{:,.0f} residues/s".format,
    "pairs_per_second": "{:.1e} pairs/s".format,
    "fit_ratio": "{:.2f} of the fit's time".format,
    "accuracy": "{:.1%}".format,
    "gain": lambda gain: f"{100 * gain:+z.1f}".replace("-", "−"),
    "sensitivity": "{:.1%}".format,
    "precision": "{:.1%}".format,
    "micro_f1": "micro-F1 {:.3f}".format,
    "log_loss": "log loss {:.3f}".format,
    "calibration_error": "ECE {:.3f}".format,
    "flagged_fraction": "{:.1%}".format,
    "peak_bytes": lambda size: f"{size / 1e9:.2f} GB",
}


def format_metrics(measurement):
    """Return the metrics of one measurement as the text of a table cell."""
    present = (name for name in _METRIC_FORMATS if name in measurement)
    text = ", ".join(_METRIC_FORMATS[name](measurement[name]) for name in present)
    return f"{text} ± {100 * measurement['gain_error']:.1f}" if "gain" in measurement else text


def _format_table(rows):
    """Format a list of dicts as a Markdown table, without the columns that are empty."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]])


def _build_row(task, measurements):
    """Return the cells for `task`, from its `measurements` by implementation."""
    own = measurements.get(RAWA, {})
    peers = [measurement for name, measurement in measurements.items() if name != RAWA]
    peers.sort(key=lambda peer: peer.get("seconds", 0))
    peer_cells = [f"{peer['implementation']}: {format_metrics(peer)}" for peer in peers]
    has_ratio = peers and "seconds" in own and "seconds" in peers[0]
    return {
        "Task": task,
        RAWA: format_metrics(own),
        "Fastest peer": "".join(peer_cells[:1]),
        "Speed-up": f"{format_number(peers[0]['seconds'] / own['seconds'])}×" if has_ratio else "",
        "Others": "; ".join(peer_cells[1:]),
        "First call": format_seconds(own["first_seconds"]) if "first_seconds" in own else "",
        "Error": f"{own['error']:.0e}".replace("0e+00", "0") if "error" in own else "",
    }


def _format_section(tasks):
    """Return a table of speed-ups or, if nothing was timed, a column for each implementation."""
    if any("seconds" in each for measurements in tasks.values() for each in measurements.values()):
        return _format_table([_build_row(*item) for item in tasks.items()])
    columns = dict.fromkeys(name for measurements in tasks.values() for name in measurements)
    return _format_table(
        [
            {"": task} | {name: format_metrics(measurements.get(name, {})) for name in columns}
            for task, measurements in tasks.items()
        ]
    )


def group_measurements(results):
    """Return the measurements by section, then task, then implementation."""
    sections = defaultdict(lambda: defaultdict(dict))
    for job in results["jobs"].values():
        for measurement in job["measurements"]:
            task = sections[measurement.get("section", job["section"])][measurement["task"]]
            task[measurement["implementation"]] = measurement
    return sections


def _format_gemm_rate(results):
    """Return the range of the rates that were measured after each job, or "" if there are none."""
    rates = sorted(job["gemm_gflops"] for job in results["jobs"].values() if "gemm_gflops" in job)
    if not rates:
        return ""
    return f"{median(rates):.0f} GFLOP/s ({rates[0]:.0f}–{rates[-1]:.0f} during the run)"


def _format_machine(results):
    machine, jobs = results["machine"], results["jobs"].values()
    libraries = ", ".join(f"{name} {version}" for name, version in machine["libraries"].items())
    runs = sorted({f"{job['version']} on {job['date']}" for job in jobs})
    cells = {
        "Processor": f"{machine['processor']}, {machine['cores']} cores",
        "Float32 matrix product": _format_gemm_rate(results),
        "Memory": f"{machine['memory_gb']} GB",
        "GPU": machine["gpu"],
        "Software": f"{machine['system']}, {libraries}",
        "rawa_accel": "; ".join(runs) or _NOT_MEASURED,
    }
    if machine["tiny"]:
        cells["Warning"] = "This run used `--tiny`, so its figures are meaningless."
    rows = [{"Component": name, "Value": text} for name, text in cells.items() if text]
    return _format_table(rows)


def _format_incomplete_jobs(results):
    rows = [
        {"Job": f"`{name}`", "Status": job["status"], "Reason": job["reason"].partition("\n")[0]}
        for name, job in results["jobs"].items()
        if job["status"] != "passed"
    ]
    return f"These jobs did not complete:\n\n{_format_table(rows)}" if rows else ""


def _get_plot_series(results):
    """Return the (n, seconds) points by action, then implementation."""
    series = defaultdict(lambda: defaultdict(list))
    for tasks in group_measurements(results).values():
        for task, measurements in tasks.items():
            if match := _PLOTTED_TASK.fullmatch(task):
                size = int(match[2].replace(",", ""))
                for name, measurement in measurements.items():
                    series[match[1]][name].append((size, measurement["seconds"]))
    return series


def _format_sections(results, prefix=""):
    parts = {name: _format_section(tasks) for name, tasks in group_measurements(results).items()}
    parts[f"{prefix}machine"] = _format_machine(results)
    parts[f"{prefix}incomplete_jobs"] = _format_incomplete_jobs(results)
    return parts


def render_page(directory):
    """Fill each `$name` line of the template from the results that are saved in `directory`."""
    results = read_results(directory / RESULTS_NAME)
    parts = _format_sections(results) | {"gpu_machine": "", "gpu_incomplete_jobs": ""}
    if (directory / GPU_RESULTS_NAME).exists():
        parts |= _format_sections(read_results(directory / GPU_RESULTS_NAME), "gpu_")
    parts["plot"] = f"![Time against n]({PLOT_NAME})" if _get_plot_series(results) else ""
    template = _TEMPLATE.read_text("utf-8")
    page = re.sub(r"(?m)^\$(\w+)$", lambda match: parts.get(match[1], _NOT_MEASURED), template)
    return re.sub(r"\n{3,}", "\n\n", page)


def _build_readme_row(title, measurements):
    row = _build_row(title, measurements)
    own = measurements[RAWA]
    if own.get("first_seconds", 0) > 1.25 * own["seconds"]:
        row[RAWA] += f" (first call {row['First call']})"
    return {name: row[name] for name in ("Task", RAWA, "Fastest peer", "Speed-up")}


def render_readme(results):
    """Return the README, with the text between its markers generated from `results`."""
    tasks = ChainMap(*map(dict, group_measurements(results).values()))
    rows = [
        _build_readme_row(title, tasks[task])
        for task, title in _README_TASKS.items()
        if RAWA in tasks.get(task, {})
    ]
    machine, rate = results["machine"], _format_gemm_rate(results)
    hardware = f"{machine['processor']}, {machine['cores']} cores"
    if rate:
        hardware += f", whose float32 matrix product ran at {rate}"
    caption = f"Time, test accuracy and peak memory. Processor: {hardware}. Under 1× the peer wins."
    text = f"{caption}\n\n{_format_table(rows)}" if rows else _NOT_MEASURED
    return _README_TABLE.sub(lambda _: f"\n{text}\n", README.read_text("utf-8"))


def draw_plot(results, path):
    """Draw fit and prediction time against n on log axes, if the results have any."""
    from matplotlib.figure import Figure  # A GPU image may lack it.
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    if not (series := _get_plot_series(results)):
        return
    figure = Figure((9, 3.6), dpi=100, layout="constrained")
    titles = {"Fit": "Fit Fashion-MNIST", "Predict": "Predict its test set"}
    colours = dict(zip(series["Fit"], _PLOT_COLOURS, strict=False))
    for index, (action, title) in enumerate(titles.items(), start=1):
        axes = figure.add_subplot(1, 2, index, xscale="log", yscale="log", title=title)
        for name, points in series[action].items():
            style = "o-" if name.startswith(RAWA) else "s--"
            sizes, seconds = zip(*sorted(points), strict=True)
            axes.plot(sizes, seconds, style, color=colours.get(name), label=name, markersize=4)
        axes.set_xticks(sorted({size for points in series[action].values() for size, _ in points}))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:,.7g}"))
        axes.set(xlabel="Training rows, n", ylabel="Seconds")
        axes.grid(color="0.9")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path)
