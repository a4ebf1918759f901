"""The GPU checks run where only the numerical libraries are installed, as on a stock GPU image."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]
PACKAGES = ["numpy", "scipy", "scikit-learn", "pandas", "llvmlite", "pytest", "hypothesis"]
PACKAGES += ["cupy-cuda13x", "nvidia-cuda-nvrtc", "jax", "array-api-compat", "platformdirs", "tqdm"]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs CuPy")]


def iterate_distributions(name):
    yield metadata.distribution(name)
    for each in map(Requirement, metadata.requires(name) or []):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            yield from iterate_distributions(each.name)


@pytest.fixture(scope="module")
def run_python(tmp_path_factory):
    """Return a function that runs Python in a virtual environment with only `PACKAGES`."""
    directory = tmp_path_factory.mktemp("stock")
    venv.create(directory, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    distributions = {each.name: each for name in PACKAGES for each in iterate_distributions(name)}
    for each in distributions.values():
        for name in {file.parts[0] for file in each.files} - {"..", *os.listdir(site)}:
            (site / name).symlink_to(each.locate_file(name))

    def run(*arguments):
        command = [directory / "bin" / "python", *arguments]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("library", ["polars", "pyarrow", "psutil", "h5py", "matplotlib", "Bio"])
def test_environment_lacks_optional_libraries(run_python, library):
    assert "ModuleNotFoundError" in run_python("-c", f"import {library}").stderr


def test_gpu_check_runs(run_python, tmp_path):
    out, names = tmp_path / "report.json", ["tests-cupy", "memcheck-cupy", "fit-cupy", "search-jax"]
    process = run_python("benchmarks/gpu_check.py", "--tiny", "--out", out, *names)
    assert process.returncode == 0, process.stdout + process.stderr
    jobs = json.loads(out.read_text())["jobs"]
    assert {name: job["status"] for name, job in jobs.items()} == dict.fromkeys(names, "passed")


def test_gpu_tests_are_collected(run_python):
    process = run_python("-m", "pytest", "-m", "gpu", "--collect-only", "-q")
    assert process.returncode == 0, process.stdout
    for directory in ("core", "search", "estimators", "backends/cupy"):
        assert f"tests/{directory}/test_" in process.stdout


def test_missing_library_fails_non_gpu_collection(run_python):
    process = run_python("-m", "pytest", "--collect-only", "-q", "tests/evaluation/test_metrics.py")
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "ModuleNotFoundError" in process.stdout
