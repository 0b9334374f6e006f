import os

import pytest
from support import run_python

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._prefetch.cores import usable_cores


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 12),
        ("0::/a/b", {"a/cpu.max": "450000 100000", "a/b/cpu.max": "max 100000"}, 4.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("3:cpu:/x", {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 12),
    ],
)
def test_cores_respect_affinity_and_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(12)), raising=False)
    files = {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("variables", "world", "expected"),
    [
        ({}, None, 8),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8"}, 8, 3),
        ({"LOCAL_WORLD_SIZE": "64"}, None, 1),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, None, 6),  # Lightning
        ({}, 4, 3),  # mp.spawn
    ],
)
def test_ranks_share_the_cores(monkeypatch, variables, world, expected):
    monkeypatch.setattr("pyg_prefetch._prefetch.cores.usable_cores", lambda: 12)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: world is not None)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: world)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert PrefetchLoader([1], "cpu").stats.threads == expected


def test_ranks_on_other_machines_take_no_cores(sim, monkeypatch):
    monkeypatch.setattr("pyg_prefetch._prefetch.cores.usable_cores", lambda: 12)
    monkeypatch.setenv("WORLD_SIZE", "64")
    assert PrefetchLoader([1]).stats.threads == 6  # there are two GPUs


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", set)(0)) < 2, reason="needs two cores")
def test_threads_are_not_bound_with_the_main_thread():
    code = """
        import os
        before = os.sched_getaffinity(0)
        import torch
        from pyg_prefetch import PrefetchLoader
        torch.ones(10**6).sum()
        where = (os.sched_getaffinity(0) for _ in range(1))
        (cores,) = loader = PrefetchLoader(where, "cpu", background=True)
        print(len(os.sched_getaffinity(0)), cores == before)
    """
    env = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "OMP_NUM_THREADS": "2"}
    assert run_python(code=code, env=env).split() == ["1", "True"]
