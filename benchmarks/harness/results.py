"""The saved result: the machine, and each job's status and measurements."""

import hashlib
import json
import os
import platform
import re
import subprocess
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import rawa_accel
from benchmarks.harness.timer import select_size

ROOT = Path(__file__).resolve().parents[2]
# These force OpenBLAS onto a slower kernel. Some hosts set them for reproducible results.
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_LIBRARIES = re.compile(r"cupy.*|jax|llvmlite|numpy|polars|scikit-learn|scipy|torch|transformers")
_CPU_FEATURES = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_bf16": "BF16", "amx_tile": "AMX"}
_HARDWARE_KEYS = ("processor", "cores", "memory_gb", "gpu", "tiny")


def remove_blas_overrides():
    for name in _BLAS_OVERRIDES:
        os.environ.pop(name, None)


def _read_output(*command):
    with suppress(OSError, subprocess.SubprocessError):
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10)
        return None if process.returncode else process.stdout.strip()


def _describe_processor():
    with suppress(OSError, TypeError):
        text = Path("/proc/cpuinfo").read_text()
        name = re.search(r"model name\s*: (.*)", text)[1]
        features = [label for flag, label in _CPU_FEATURES.items() if flag in text.split()]
        return f"{name} ({', '.join(features)})" if features else name
    return platform.processor() or platform.machine()


def describe_machine():
    """Return the hardware and the library versions. It omits the host name."""
    versions = {package.name or "": package.version for package in metadata.distributions()}
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "processor": _describe_processor(),
        "cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9),
        "gpu": _read_output(
            "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
        ),
        "system": f"{platform.system()}, Python {platform.python_version()}",
        "libraries": {
            name: versions[name] for name in sorted(versions) if _LIBRARIES.fullmatch(name)
        },
        "tiny": select_size(False, True),
    }


def describe_sources():
    """Return the date, and the version, commit and hash of the package's sources."""
    digest = hashlib.sha256()
    for path in sorted(ROOT.glob("rawa_accel/**/*")):
        if path.suffix in (".py", ".cu", ".cuh"):
            digest.update(path.relative_to(ROOT).as_posix().encode() + path.read_bytes())
    return {
        "date": time.strftime("%Y-%m-%d"),
        "version": rawa_accel.__version__,
        "commit": _read_output("git", "rev-parse", "--short", "HEAD"),
        "sources_sha256": digest.hexdigest()[:16],
    }


def create_results():
    return {"machine": describe_machine(), "jobs": {}}


def read_results(path):
    """Return the results saved at `path`, or raise `ValueError`."""
    try:
        results = json.loads(path.read_bytes())
        return {"machine": dict(results["machine"]), "jobs": dict(results["jobs"])}
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a benchmark result ({error!r}).") from error


def resume_results(path):
    """Return the results saved at `path`, which must be from this machine."""
    results, machine = read_results(path), describe_machine()
    for key in _HARDWARE_KEYS:
        if (saved := results["machine"].get(key)) != machine[key]:
            raise ValueError(
                f"{path} was measured with {key}={saved!r}, and this run has {machine[key]!r}. "
                "Pass --restart, or another --output directory."
            )
    return results


def write_results(results, path):
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    temporary_path.replace(path)
