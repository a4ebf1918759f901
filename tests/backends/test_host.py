"""Hosts that lack or forbid something: a home, a private cache, executable memory, cgroup files."""

import os
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec
from rawa_accel._backends.numpy import backend as numpy_backend
from rawa_accel._backends.numpy import jit, kernels
from rawa_accel._utils import files as user_cache
from rawa_accel._utils import memory
from tests import reference
from tests.samples import make_blobs, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@linux_only
@pytest.mark.parametrize(
    ("missing", "room"), [(None, 4700), ("stat", 4000), ("usage", 9000), ("proc", 4700)]
)
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", ("pod/memory.max", "pod/memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/not/mounted",
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, files, missing, room):
    limit, usage = tmp_path / files[0], tmp_path / files[1]
    (limit.parent / "job").mkdir(parents=True)
    (limit.parent / "job" / "memory.max").write_text("max\n")
    limit.write_text("9000\n")
    if missing != "usage":
        usage.write_text("5000\n")
    if missing != "stat":
        limit.with_name("memory.stat").write_text(f"anon 4000\n{files[2]} 700\n")
    if missing == "proc":
        monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "absent")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_find_limited_cgroups", memory._find_limited_cgroups.__wrapped__)
    assert memory.get_free_host_bytes() == room


@linux_only
def test_a_limit_on_address_space_counts(tmp_path, monkeypatch):
    (tmp_path / "statm").write_text("10 4 2 1 0 3 0\n")
    monkeypatch.setattr(memory, "_MAPPED_PAGES", tmp_path / "statm")
    monkeypatch.setattr("resource.getrlimit", lambda _: (10**6, 10**6))
    assert memory.get_free_host_bytes() == 10**6 - 10 * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def loops(tmp_path, monkeypatch):
    """An empty cache, and `run`, which loads two loops anew and says how many it had to compile."""
    compiled, compile_anew = [], jit._emit_machine_code
    monkeypatch.setattr(user_cache, "user_cache_path", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr(
        jit, "_emit_machine_code", lambda *a: compiled.append(1) or compile_anew(*a)
    )
    monkeypatch.setattr(kernels, "compile_block", kernels.compile_block.__wrapped__)

    def run():
        compiled.clear()
        X = make_blobs()[0]
        for spec, name in [
            (KernelSpec(False, False), "rbf"),
            (KernelSpec(True, True), "exponential"),
        ]:
            K = open_backend("numpy").compute_kernel_block(X, X, spec)
            assert_allclose(K, reference.compute_kernel(X, X, 1, name), atol=1e-13)
        return len(compiled)

    return SimpleNamespace(run=run, folder=tmp_path / "cache" / "rawa-accel" / "loops")


@pytest.mark.parametrize("damage", ["truncated", "replaced", "writable"])
def test_a_cached_loop_runs_only_if_it_is_the_one_that_was_saved(loops, damage):
    assert (loops.run(), loops.run()) == (2, 0)
    first, second = loops.folder.iterdir()
    if damage == "writable":
        first.chmod(0o666)
    else:
        first.write_bytes(second.read_bytes() if damage == "replaced" else first.read_bytes()[:-1])
    assert (loops.run(), loops.run()) == (1, 0)


def test_loops_are_neither_read_nor_written_in_an_open_folder(loops):
    loops.run()
    loops.folder.chmod(0o777)
    next(loops.folder.iterdir()).unlink()
    assert loops.run() == 2
    assert len(list(loops.folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("level", "mode", "members", "used"),
    [
        (0, 0o755, [], True),
        (0, 0o1777, [], False),
        (0, 0o770, ["colleague"], False),
        (1, 0o777, [], False),
        (2, 0o775, ["colleague"], False),
        (2, 0o1777, [], True),
    ],
)
def test_only_a_folder_that_others_cannot_change_is_used(
    loops, monkeypatch, level, mode, members, used
):
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name="lab", gr_mem=members))
    folder = user_cache.get_cache_directory("loops")
    [folder, *folder.parents][level].chmod(mode)
    assert user_cache.get_cache_directory("loops") == (folder if used else None)


@pytest.mark.parametrize(
    ("owner", "group", "members", "protected"),
    [(7, "me", [], True), (7, "me", ["you"], False), (7, "lab", [], False), (8, "me", [], False)],
)
def test_a_group_may_write_only_if_it_is_the_users_own(
    monkeypatch, owner, group, members, protected
):
    monkeypatch.setattr("os.geteuid", lambda: 7)
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name=group, gr_mem=members))
    path = SimpleNamespace(stat=lambda: SimpleNamespace(st_uid=owner, st_gid=7, st_mode=0o775))
    assert user_cache.is_protected(path) == protected


def test_a_cache_that_cannot_be_made_is_not_needed(loops, tmp_path):
    (tmp_path / "cache").touch()
    assert (loops.run(), loops.run()) == (2, 2)


def test_a_user_with_no_home_can_fit_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(kernels, "compile_block", cache(kernels.compile_block.__wrapped__))
    X, y, Q = make_blobs()
    reference.assert_within_tolerance(RaWaClassifier().fit(X, y), X, y, Q, 1e-10)
    assert user_cache.get_cache_directory("loops") is None
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "model",
    [
        RaWaClassifier(solver="cholesky"),
        RaWaClassifier(solver="cg", kernel="exponential"),
        RaWaClassifier(n_landmarks=30, solver="cg", random_state=0),
        RaWaClassifierCV(),
    ],
    ids=["cholesky", "cg", "landmarks", "search"],
)
def test_the_generic_path_takes_over_when_llvm_fails(monkeypatch, caplog, model):
    X, y, Q = make_blobs(120 if isinstance(model, RaWaClassifierCV) else 700)
    expected = model.fit(X, y).decision_function(Q)

    def fail(source):
        raise RuntimeError("no such target")

    monkeypatch.setattr(jit, "_load", fail)
    monkeypatch.setattr(numpy_backend, "_BACKEND", numpy_backend._create_backend())
    scores = model.fit(X, y).decision_function(Q)
    assert np.abs(scores - expected).max() <= 1e-3 * np.abs(expected).max()
    assert caplog.text.count("no such target") == 1


@linux_only
def test_a_process_without_executable_memory_fits_and_says_so():
    printed = run_python(
        """
        import ctypes
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, [REFUSE_EXEC_GAIN, 0, 0, 0])):
            raise SystemExit(0)

        from rawa_accel import RaWaClassifier
        from rawa_accel.cli import main
        from tests import reference
        from tests.samples import make_blobs
        main(["info"])
        X, y, Q = make_blobs(700)
        reference.assert_within_tolerance(RaWaClassifier(backend="numpy").fit(X, y), X, y, Q, 1e-3)
        """
    )
    if not printed:
        pytest.skip("needs Linux 6.3 or later")
    assert "may not make memory executable), so the slower generic path runs" in printed
