"""What `stats` suggests for each way in which an epoch can be slow.

It suggests only what applies to this loader: nothing that the decision has ruled out, and nothing
that would not touch the slow part.

The parts are the timers in `stats`. "start" is the time in `iter`, "source" that in the loader and
its transform, and "staging" that of pinning and queueing copies.
"""

from enum import Enum

from ._decision import Decision
from ._facts import Facts, SamplerFacts


class Remedy(Enum):
    """Something that the user can change. Its value completes the words "try ..."."""

    BACKGROUND = "background=True"
    MORE_WORKERS = "more num_workers in the loader"
    PERSISTENT_WORKERS = "persistent_workers=True in the loader"
    MORE_THREADS = "more num_threads"
    SMALLER_FANOUT = "a smaller fan-out"
    FEATURE_CACHE = "a feature_cache, or a larger one"
    SMALLER_DTYPE = "features of a smaller dtype"
    KEEP_ON_HOST = "keep_on_host for what the step does not read"
    TRANSFORM_ON_DEVICE = "the loader's transform as the wrapper's, which runs on the device"
    PACK = (
        "pack(dataset), which reads each item only once, if the data set and its transform draw "
        "no random numbers"
    )


Remedies = dict[str, list[Remedy]]  # by the timer that has taken the most time, the best first


def remedies_for(facts: Facts, decision: Decision) -> Remedies:
    """What would speed up each part of an epoch that runs as `decision` says."""
    timers = ("start", "source", "sampling", "gathering", "staging", "transform")
    remedies: Remedies = {timer: [] for timer in timers}
    if decision.starts_workers and not facts.loader.has_persistent_workers:
        remedies["start"].append(Remedy.PERSISTENT_WORKERS)
    if not facts.options.background:
        remedies["source"].append(Remedy.BACKGROUND)
        remedies["transform"].append(Remedy.BACKGROUND)
    if facts.device.type != "cpu":
        remedies["staging"] += Remedy.KEEP_ON_HOST, Remedy.SMALLER_DTYPE

    sampler = facts.sampler
    if decision.path == "ordinary" and facts.loader.can_use_workers:
        remedies["source"].append(Remedy.MORE_WORKERS)
    collate = facts.collate
    if collate is not None and collate.items_from == "code" and not collate.customisation:
        remedies["source"].insert(0, Remedy.PACK)
    if decision.path == "graph" and sampler is not None:
        _add_for_graph_path(remedies, facts, sampler, decision)
    return remedies


def _add_for_graph_path(
    remedies: Remedies, facts: Facts, sampler: SamplerFacts, decision: Decision
) -> None:
    """Adds to `remedies` those for slow sampling, gathering and host transforms."""
    has_spare_cores = decision.engine == "host" and decision.threads + 1 <= facts.device.cores
    # A hook is the loader's `transform_sampler_output`.
    runs_users_code = sampler.has_hook or sampler.has_own_negatives
    # Threads help only if batches may be made ahead, and the user has not fixed how many. Small
    # batches get no threads unasked, and leave the gather to torch. Given some, they would.
    would_look_ahead = decision.leaves_gather_to_torch and not runs_users_code
    could_look_ahead = decision.making_depth > 0 or would_look_ahead
    is_depth_free = facts.options.depth is None or facts.options.depth > decision.threads
    gains_from_threads = has_spare_cores and could_look_ahead and is_depth_free

    if sampler.has_transform and facts.device.has_streams:
        remedies["source"].append(Remedy.TRANSFORM_ON_DEVICE)
    if gains_from_threads:
        remedies["sampling"].append(Remedy.MORE_THREADS)
    if runs_users_code and not facts.options.background:
        remedies["sampling"].append(Remedy.BACKGROUND)
    if sampler.has_fanout:
        remedies["sampling"].append(Remedy.SMALLER_FANOUT)

    if facts.graph.is_behind_user_code:
        return
    if gains_from_threads:
        remedies["gathering"].append(Remedy.MORE_THREADS)
    # A cache saves copies only if the rows go straight to the device, with no batch on the host.
    if facts.device.has_streams and decision.is_direct and facts.graph.cache_refusal is None:
        remedies["gathering"].append(Remedy.FEATURE_CACHE)
        remedies["staging"].insert(0, Remedy.FEATURE_CACHE)
    remedies["gathering"].append(Remedy.SMALLER_DTYPE)
