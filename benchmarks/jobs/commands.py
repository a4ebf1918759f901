"""Whole commands on tables, with start-up, and the same features through Python."""

import json
import shlex
import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks.datasets import load_dataset, load_split, make_synthetic, read_diamonds, write_table
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import select_size, time_call

_ENTRY_POINT = "import sys, rawa_accel.cli; sys.exit(rawa_accel.cli.main())"
# A process inherits its parent's peak memory, so a small launcher starts and times the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss])
"""


def time_command(arguments):
    """Run `rawa` with the shell words `arguments` once. Return its `seconds` and `peak_bytes`."""
    command = [sys.executable, "-Sc", _LAUNCHER, sys.executable, "-c", _ENTRY_POINT]
    process = subprocess.run([*command, *shlex.split(arguments)], stdout=subprocess.PIPE)
    if process.returncode:
        raise RuntimeError(f"`rawa {arguments}` failed.")
    seconds, max_rss = json.loads(process.stdout)
    return {"seconds": seconds, "peak_bytes": max_rss * (1 if sys.platform == "darwin" else 1024)}


def read_labels(path):
    """Return the `label` column of a table that `rawa predict` wrote, as text."""
    import polars as pl  # A GPU image may lack it.

    table = (pl.scan_parquet if path.endswith(".parquet") else pl.scan_csv)(path)
    return table.select(pl.col("label").cast(pl.String)).collect().to_series().to_numpy()


def check_row_count(path, expected):
    if (count := len(read_labels(path))) != expected:
        raise AssertionError(f"{path} has {count:,} rows; expected {expected:,}.")


def measure_fit_and_predict(title, data, suffix):
    """Yield `rawa fit`, with its search, and `rawa predict` on the test rows of `data`."""
    write_table(f"train.{suffix}", data.X, data.y)
    write_table(f"test.{suffix}", data.X_test)
    metrics = time_command(f"fit train.{suffix} -o model.rawa --backend numpy")
    yield make_measurement(f"`rawa fit`, {title}, n = {len(data.y):,}", metrics)
    metrics = time_command(f"predict model.rawa test.{suffix} -o out.{suffix} --backend numpy")
    expected = [f"c{label}" for label in data.y_test]
    accuracy = np.mean(read_labels(f"out.{suffix}") == np.array(expected))
    task = f"`rawa predict`, its {len(expected):,} test rows"
    yield make_measurement(task, metrics, accuracy=accuracy)


def measure_fashion_commands():
    data = load_split("fashion").convert_to_float32()
    yield from measure_fit_and_predict("Fashion-MNIST", data, "parquet")


def measure_small_commands():
    X, y = load_dataset("yeast")
    write_table("yeast.csv", X, y)
    write_table("rows.csv", X[:20])
    time_command("fit yeast.csv -o model.rawa --no-search")  # It compiles the bytecode.
    commands = {
        "`rawa --help`": "--help",
        "`rawa fit`, yeast": "fit yeast.csv -o model.rawa",
        "`rawa predict`, 20 rows": "predict model.rawa rows.csv -o out.csv",
        "`rawa evaluate --no-search`, yeast": "evaluate yeast.csv --no-search",
    }
    for task, arguments in commands.items():
        yield make_measurement(task, time_command(arguments))
    check_row_count("out.csv", 20)


def measure_streaming_prediction():
    from rawa_accel import load

    X, _ = make_synthetic(200_000, seed=1)
    write_table("train.csv", *make_synthetic(10_000))
    time_command("fit train.csv -o model.rawa --no-search")
    _, metrics = time_call(partial(load("model.rawa")[-1].predict_proba, X))
    yield make_measurement("`predict_proba`, 200,000 × 89 in memory, n = 10,000", metrics)
    for suffix, title in {"parquet": "Parquet", "csv": "CSV with 6 decimals"}.items():
        write_table(f"rows.{suffix}", X)
        metrics = time_command(f"predict model.rawa rows.{suffix} -o out.{suffix}")
        check_row_count(f"out.{suffix}", len(X))
        yield make_measurement(f"`rawa predict`, the same rows as {title}", metrics)


def measure_mixed_table(size, copies):
    """Fit on `size` diamonds with text columns and missing cells, and predict `copies` of them."""
    import polars as pl

    from rawa_accel.pipeline import fit_pipeline, predict_table

    table = read_diamonds().head(select_size(size, 200))
    table.loc[::20, "depth"] = np.nan
    table.insert(0, "id", [f"D{i}" for i in range(len(table))])
    table.to_csv("train.csv", index=False)
    train = pl.read_csv("train.csv")
    rows = pl.concat([train.drop("cut")] * select_size(copies, 1))
    rows.write_csv("rows.csv")

    suffix = f"text and missing cells, n = {size:,}"
    model, metrics = time_call(partial(fit_pipeline, train, label="cut", search=False))
    yield make_measurement(f"`fit_pipeline(search=False)`, {suffix}", metrics)
    metrics = time_command("fit train.csv --label cut -o model.rawa --no-search")
    yield make_measurement(f"`rawa fit --no-search`, {suffix}", metrics)
    result, metrics = time_call(partial(predict_table, model, rows, top_k=3))
    yield make_measurement(f"`predict_table(top_k=3)`, {size * copies:,} such rows", metrics)
    metrics = time_command("predict model.rawa rows.csv -o out.csv --top-k 3 --keep-columns color")
    check_row_count("out.csv", len(result))
    yield make_measurement(
        f"`rawa predict --top-k 3 --keep-columns`, {size * copies:,} rows", metrics
    )
