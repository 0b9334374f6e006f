"""Collects what the simulator saw during a block of code."""

import contextlib
from types import SimpleNamespace

from .native import DEVICE_COUNT, library


class Report(SimpleNamespace):
    """What the simulator saw inside one `watch()` block. README.md lists the possible lines.

    It has no attributes until the block ends, so that a check inside it cannot pass by accident.
    """

    problems: list[str]  # a line for each race or misuse of memory
    problem_types: set[str]  # those lines' prefixes, such as "race"
    trace: list[str]  # a line for each copy, pinning, and wait of the host
    devices: set[int]  # those on which a real driver would have opened a context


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
        report.problem_types = {problem.split(":")[0] for problem in report.problems}
        report.trace = native.sim_take_trace().decode().splitlines()
        report.devices = {i for i in range(DEVICE_COUNT) if native.sim_device_was_touched(i)}
