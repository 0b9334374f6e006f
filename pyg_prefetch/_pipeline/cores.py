"""Which cores this process may use."""

import ctypes
import math
import os
from functools import cache
from pathlib import Path

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable_cores(root: Path = Path("/")) -> float:
    """As far as its affinity and its container allow."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min(len(os.sched_getaffinity(0) | _openmp_cores()), *_quotas(root))


def unbind_thread() -> None:
    """A new thread inherits the one core to which OpenMP may have bound the main thread."""
    if cores := _openmp_cores():
        os.sched_setaffinity(0, cores | os.sched_getaffinity(0))


def _openmp_cores() -> set[int]:
    """OpenMP's places are all that is left of the affinity with which the process started."""
    if not (hasattr(os, "sched_setaffinity") and any(map(os.environ.get, _BINDING))):
        return set()
    openmp, cores = ctypes.CDLL(None), set[int]()
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        cores.update(ids)
    return cores


@cache
def _quotas(root: Path) -> list[float]:
    """The CPU limits of this process's control groups and their parents, v1 or v2."""
    listing, limits = root / "proc/self/cgroup", [math.inf]
    for line in listing.read_text().splitlines() if os.access(listing, os.R_OK) else []:
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        leaf = Path(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            files = [root / "sys/fs/cgroup" / controllers / folder / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdecimal():  # "max" and -1 mean no limit
                    limits.append(int(quota) / int(period))
    return limits
