"""Finds out which CPU cores this process may use, to size and place our threads."""

import ctypes
import math
import os
from functools import cache
from pathlib import Path

# With any of these set, OpenMP may bind the main thread to a single core when torch is imported.
_OPENMP_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable_cores(root: Path = Path("/")) -> float:
    """Returns how many cores the process's affinity and its container's CPU quota allow.

    A quota may be a fraction. `root` is the folder that holds `proc` and `sys`.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = os.sched_getaffinity(0) | _openmp_cores()
    return min(len(cores), _cpu_quota(root))


def unbind_thread() -> None:
    """Lets the calling thread run on all of the process's cores.

    A new thread inherits the one core to which OpenMP may have bound the main thread.
    """
    cores = _openmp_cores()
    if cores:
        os.sched_setaffinity(0, cores | os.sched_getaffinity(0))


def _openmp_cores() -> set[int]:
    """Returns the cores over which OpenMP binds its threads, or none if it binds no thread.

    Once OpenMP has bound the main thread, its list of places is the only record of the affinity
    with which the process started.
    """
    is_binding = any(map(os.environ.get, _OPENMP_BINDING_VARIABLES))
    if not (is_binding and hasattr(os, "sched_setaffinity")):
        return set()
    openmp = ctypes.CDLL(None)  # the libraries that are already loaded
    if not hasattr(openmp, "omp_get_num_places"):
        return set()
    cores: set[int] = set()
    for place in range(openmp.omp_get_num_places()):
        core_ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, core_ids)
        cores.update(core_ids)
    return cores


@cache
def _cpu_quota(root: Path) -> float:
    """Returns the tightest CPU limit, in cores, of this process's cgroups and their parents."""
    listing = root / "proc/self/cgroup"
    if not os.access(listing, os.R_OK):
        return math.inf
    quota = math.inf
    for line in listing.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        is_version_1 = bool(controllers)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_version_1 else ["cpu.max"]
        own_folder = Path(group.lstrip("/"))
        for folder in (own_folder, *own_folder.parents):
            files = [root / "sys/fs/cgroup" / controllers / folder / name for name in names]
            quota = min(quota, _read_cpu_quota(files))
    return quota


def _read_cpu_quota(files: list[Path]) -> float:
    """Returns one cgroup's limit in cores. Together, `files` hold its run time and its period."""
    if not all(os.access(file, os.R_OK) for file in files):
        return math.inf
    run_time, period = " ".join(file.read_text() for file in files).split()
    if not run_time.isdecimal():  # "max" and -1 mean no limit
        return math.inf
    return int(run_time) / int(period)
