"""Times contenders in turns. On a noisy machine, only ratios within one run mean anything."""

import random
import statistics
import time
from collections.abc import Callable, Iterable

import torch


def interleave(
    contenders: dict[str, Callable[[], float]], rounds: int, rest: float = 0
) -> dict[str, float]:
    """Calls each contender once per round, and returns the median of what each has measured.

    An extra first round warms up, and does not count. `rest` is a pause in seconds before each
    call, since OpenMP's threads spin for a while after their last task.
    """
    results: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    rng = random.Random(0)
    for _ in range(rounds + 1):
        for name in names:
            time.sleep(rest)
            results[name].append(contenders[name]())
        rng.shuffle(names)  # each inherits caches and heap from the one before
    return {name: statistics.median(values[1:]) for name, values in results.items()}


def milliseconds(work: Callable[[], object]) -> float:
    """Calls `work` once, and returns how long that took."""
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def per_batch(
    loader: Iterable[object],
    device: torch.device,
    step: Callable[[object], object] = lambda _: None,
) -> Callable[[], float]:
    """Returns a timer that runs one epoch with `step`, and gives the milliseconds per batch.

    The time includes the start of the epoch, and the device's finishing its work.
    """

    def measure() -> float:
        count = 0
        start = time.perf_counter()
        for batch in loader:
            step(batch)
            count += 1
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return 1e3 * (time.perf_counter() - start) / count

    return measure


def report(title: str, times: dict[str, float], baseline: float) -> None:
    """Prints each contender's time, and how many times as fast as `baseline` it is."""
    print(f"\n{title}")
    for name, value in times.items():
        print(f"  {name:<36}{value:9.2f} ms {baseline / value:7.2f}x", flush=True)
