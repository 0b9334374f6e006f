"""Collects what the simulator saw during a block of code."""

import contextlib
from types import SimpleNamespace

from .native import DEVICE_COUNT, library


class Report(SimpleNamespace):
    """Has no values until the block ends, so that a check inside it cannot pass by accident."""

    problems: list[str]
    kinds: set[str]
    trace: list[str]
    devices: set[int]


@contextlib.contextmanager
def watch(polls=2):
    """Yields a report that is filled in on exit.

    `query()` on an unfinished event or stream returns False `polls` times, then True.
    """
    native = library()
    native.sim_begin_watch(polls)
    report = Report()
    try:
        yield report
    finally:
        native.sim_finish_all_work()
        report.problems = native.sim_take_problems().decode().splitlines()
        report.kinds = {problem.split(":")[0] for problem in report.problems}
        report.trace = native.sim_take_trace().decode().splitlines()
        report.devices = {i for i in range(DEVICE_COUNT) if native.sim_device_was_touched(i)}
