"""How an epoch runs. `decide` is the only place that chooses, and it is a pure function.

The paths in `_paths/` turn its `Decision` into stages, and choose nothing themselves.

A *built-in* sampler is one of this package's. It *stands in* for PyG's when it is swapped in with
the same settings. The *hook* is the loader's `transform_sampler_output`. A *whole* batch is one
that is finished on the host before it is moved.
"""

from dataclasses import dataclass, fields, replace
from typing import Literal

from ._facts import CollateFacts, Facts, SamplerFacts
from ._refusal import Refusal

WORTH_A_THREAD = 1 << 20  # bytes. Copying fewer takes less time than handing them to a thread
_WORTH_A_THREAD_FROM_CPU_CACHE = 16 << 20  # the same, for the rows of a small graph
_MOST_THREADS = 8  # past this, memory bandwidth is the limit, and each adds a batch in flight

_SWAP_IN_BUILT_IN = "Pass fast_sampling=True"

_SAMPLER_IN_WORKERS = Refusal(
    "the loader's workers run the sampler that it was given",
    "Pass fast_sampling=True, or num_workers=0",
)


@dataclass(frozen=True)
class Decision:
    """The way that one epoch takes, and why it takes no faster one."""

    path: Literal["ordinary", "collate", "graph"]
    sampler: Literal["", "built-in", "PyG", "custom"] = ""
    engine: Literal["", "host", "device"] = ""
    swaps_sampler: bool = False  # whether the built-in sampler stands in for PyG's
    draws_tasks: bool = False  # whether the wrapper draws the seeds, and an RNG seed per batch
    draws_at_iter: bool = False  # whether it draws them in `iter`, and not in the first `next`
    starts_workers: bool = False  # whether the loader's `num_workers` are started
    is_direct: bool = False  # whether rows go to the device with no whole batch on the host
    joins_on_pool: bool = False  # whether the collate path copies its batches on threads
    uses_cache: bool = False
    pads: bool = False
    leaves_gather_to_torch: bool = False  # whether torch gathers small batches, and not our pool

    threads: int = 0
    depth: int = 1  # the most batches in flight, beyond the one in use. These three share it:
    making_depth: int = 0  # being sampled, gathered or collated
    sending_depth: int = 0  # whole on the host, and on their way to the device
    background_depth: int = 0  # read ahead by the thread of `background=True`

    path_refusal: Refusal | None = None  # why not a faster path
    device_refusal: Refusal | None = None  # why not the device engine, if that was a candidate
    resume_refusal: Refusal | None = None  # why the epoch position cannot be saved
    cache_refusal: Refusal | None = None  # why a `feature_cache` that was given has no effect
    warnings: tuple[tuple[str, str], ...] = ()  # the option that each is about, and its text

    @property
    def reason(self) -> str:
        """Why not a faster path or, on the graph path, why not the device engine."""
        refusal = self.device_refusal if self.path == "graph" else self.path_refusal
        return "" if refusal is None else str(refusal)

    def __str__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return "\n".join(f"{name}: {value}" for name, value in values if value)


def decide(facts: Facts) -> Decision:
    """Chooses how an epoch runs. Raises if the user insists on an option that cannot apply."""
    if facts.sampler is not None:
        decision = _for_sampling_loader(facts, facts.sampler)
    else:
        decision = _for_other_loader(facts)
    if facts.options.pad:
        if (refusal := _why_not_padded(facts, decision)) is not None:
            raise ValueError(f"pad=True cannot apply: {refusal}")
        decision = replace(decision, pads=True)
    decision = _with_engine(facts, decision)
    return _with_cache(facts, decision) if facts.loader.has_cache else decision


def _allowed_threads(facts: Facts) -> int:
    """The user's `num_threads`, or else one for each of this rank's cores, up to a limit."""
    if facts.options.num_threads is not None:
        return facts.options.num_threads
    return max(1, min(int(facts.device.cores), _MOST_THREADS))


# The ordinary path and the collate path


def _for_other_loader(facts: Facts) -> Decision:
    """The decision for a loader that does not sample: the collate path, or the ordinary one."""
    refusal: Refusal | None = Refusal(f"{facts.loader.class_name} is not a PyG node or link loader")
    if facts.options.fast_sampling:
        raise ValueError(f"fast_sampling=True cannot apply: {refusal}")
    if facts.collate is not None:
        refusal = _collate_refusal(facts, facts.collate)
        if refusal is None:
            return _collate_path(facts, facts.collate)
    return _ordinary_path(facts, refusal)


def _collate_refusal(facts: Facts, collate: CollateFacts) -> Refusal | None:
    """Why PyG's `DataLoader` has to make its batches itself."""
    if collate.customisation:
        return Refusal(collate.customisation)
    if facts.loader.num_workers and collate.items_from == "code":
        cause = "the loader's workers run the data set's code or its transform"
        return Refusal(cause, "Use pack(dataset), or num_workers=0")
    return None if facts.obstacle is None else facts.obstacle.refusal


def _ordinary_path(facts: Facts, path_refusal: Refusal | None) -> Decision:
    """The decision to read the loader as it is. `path_refusal` says why nothing faster applies."""
    resume_refusal = None
    if facts.collate is not None and path_refusal is not None and path_refusal.remedy:
        cause = f"the loader takes the ordinary path, as {path_refusal.cause}"
        resume_refusal = Refusal(cause, path_refusal.remedy)
    elif not facts.loader.has_state:
        name = facts.loader.class_name
        cause = f"{name} has no state_dict, and takes the ordinary path ({path_refusal})"
        resume_refusal = Refusal(cause, _way_to_resume(facts))
    depth = facts.options.depth or 1
    decision = Decision(
        "ordinary",
        starts_workers=facts.loader.num_workers > 0,
        threads=_allowed_threads(facts),
        depth=depth,
        path_refusal=path_refusal,
        resume_refusal=resume_refusal,
    )
    return _with_whole_batches_ahead(facts, decision, depth)


def _way_to_resume(facts: Facts) -> str:
    """What would let a loader on the ordinary path resume."""
    sampler = facts.sampler
    if sampler is None:
        return "Use torchdata's StatefulDataLoader, or PyG's loaders with fast_sampling=True"
    if sampler.path_refusal is not None:
        return "It needs PyG's unchanged loader and sampler"
    if sampler.is_built_in:
        return "Pass fast_sampling=True, or num_workers=0"
    return _SWAP_IN_BUILT_IN if sampler.swap_refusal is None else ""


def _with_whole_batches_ahead(facts: Facts, decision: Decision, count: int) -> Decision:
    """Lets `count` whole host batches be ahead of the step, where there is something to overlap."""
    if facts.options.background:
        return replace(decision, background_depth=count)
    if facts.device.has_streams:
        return replace(decision, sending_depth=count)
    return decision


def _collate_path(facts: Facts, collate: CollateFacts) -> Decision:
    """The decision to join the graphs ourselves, on the pool if the batches are large."""
    options, threads = facts.options, _allowed_threads(facts)
    decision = Decision("collate", threads=threads, depth=options.depth or 1)
    # On the CPU, threads only stand in for the workers that the loader asks for.
    wants_threads = facts.device.has_streams or facts.loader.num_workers > 0
    if not (wants_threads and collate.estimated_batch_bytes >= WORTH_A_THREAD):
        return _with_whole_batches_ahead(facts, decision, decision.depth)
    whole_batches = 1 if options.background or facts.device.has_streams else 0
    depth = options.depth or max(1, min(threads, facts.loader.num_workers)) + whole_batches
    decision = replace(
        decision, joins_on_pool=True, depth=depth, making_depth=depth - whole_batches
    )
    return _with_whole_batches_ahead(facts, decision, whole_batches)


# The graph path


def _for_sampling_loader(facts: Facts, sampler: SamplerFacts) -> Decision:
    """The decision for a loader that samples: which sampler, and the graph or ordinary path."""
    options, swaps_sampler = facts.options, _swaps_sampler(facts, sampler)
    keeps_workers = facts.loader.num_workers > 0 and not (
        sampler.is_our_class or options.fast_sampling
    )
    refusal = sampler.path_refusal
    if not (swaps_sampler or sampler.is_built_in):
        refusal = (
            refusal or sampler.swap_refusal or Refusal("fast_sampling=False keeps PyG's sampler")
        )
    elif keeps_workers and sampler.is_users_choice:
        refusal = refusal or _SAMPLER_IN_WORKERS
    has_code = sampler.has_transform or sampler.has_hook or facts.graph.is_behind_user_code
    has_code = sampler.is_given or (has_code and sampler.filters_in_workers)
    if refusal is not None:
        # Read ahead, the loader would give features from before the last step.
        decision = replace(_ordinary_path(facts, refusal), sending_depth=0)
    elif keeps_workers and has_code and not options.pad:
        cause = "the loader's workers run a sampler, transform, hook or FeatureStore of yours"
        decision = _ordinary_path(
            facts, Refusal(cause, "Pass fast_sampling=True to sample on threads")
        )
        decision = replace(decision, draws_tasks=True, resume_refusal=None)
    else:
        decision = _host_engine(facts, sampler)
    name = "built-in" if swaps_sampler else sampler.name
    return replace(decision, sampler=name, swaps_sampler=swaps_sampler)


def _swaps_sampler(facts: Facts, sampler: SamplerFacts) -> bool:
    """Whether the built-in sampler stands in for PyG's."""
    fast_sampling = facts.options.fast_sampling
    if sampler.is_built_in or fast_sampling is False:
        return False
    if sampler.swap_refusal is None:
        return True
    if fast_sampling:
        raise ValueError(f"fast_sampling=True cannot apply: {sampler.swap_refusal}")
    if not sampler.has_back_end:
        raise ImportError(
            f"No installed package can sample for this loader: {sampler.swap_refusal}"
        )
    return False


def _host_engine(facts: Facts, sampler: SamplerFacts) -> Decision:
    """The decision for the graph path on the host: its threads and look-ahead."""
    options, has_streams = facts.options, facts.device.has_streams
    is_light = _gains_nothing_from_threads(facts, sampler)
    threads = 0 if is_light else _allowed_threads(facts)
    depth = options.depth or max(1, threads)
    whole_batches = 1 if options.background else 0
    making_depth = depth - whole_batches
    if not (threads or has_streams) or sampler.has_hook or sampler.has_own_negatives:
        making_depth = 0  # the user's code draws its random numbers where it would bare

    return Decision(
        "graph",
        engine="host",
        draws_tasks=True,
        # As the bare loader does if it has workers, so that leaving them out changes no batch.
        draws_at_iter=options.background or facts.loader.num_workers > 0,
        is_direct=_direct_refusal(facts, sampler) is None,
        leaves_gather_to_torch=is_light and not options.background,
        threads=threads,
        depth=depth,
        making_depth=making_depth,
        background_depth=whole_batches,
    )


def _gains_nothing_from_threads(facts: Facts, sampler: SamplerFacts) -> bool:
    """Whether a batch for the CPU takes about as long to make as to hand to a thread."""
    if facts.device.type != "cpu" or facts.options.num_threads is not None:
        return False
    if facts.graph.is_behind_user_code:
        return False
    least = _WORTH_A_THREAD_FROM_CPU_CACHE if facts.graph.is_small else WORTH_A_THREAD
    return sampler.estimated_batch_bytes < least


def _direct_refusal(facts: Facts, sampler: SamplerFacts) -> Refusal | None:
    """Why each batch has to be whole on the host before it is moved."""
    if sampler.has_transform:
        return Refusal(
            "the loader's transform needs the batch on the host",
            "Pass it to the wrapper instead, which applies it on the device",
        )
    if facts.loader.has_own_transfer:
        return Refusal("the wrapper's own non_blocking_transfer needs the batch on the host")
    if facts.device.has_streams or facts.graph.is_behind_user_code:
        return facts.graph.direct_refusal
    if facts.device.type != "cpu":
        return Refusal(f"{facts.device.type} has no streams")
    return None


def _tasks_refusal(facts: Facts, decision: Decision) -> Refusal | None:
    """Why the wrapper does not draw the tasks, which padding and the device engine both need."""
    sampler = facts.sampler
    if decision.draws_tasks:
        return None
    if sampler is None:
        return Refusal("it needs one of PyG's node or link loaders")
    if sampler.path_refusal is not None:
        return Refusal(sampler.path_refusal.cause, "It needs PyG's unchanged loader")
    if sampler.is_built_in:
        return _SAMPLER_IN_WORKERS
    return sampler.swap_refusal or Refusal("it needs the built-in sampler", _SWAP_IN_BUILT_IN)


def _why_not_padded(facts: Facts, decision: Decision) -> Refusal | None:
    """Why `pad=True` cannot apply to the path that `decision` has chosen."""
    if facts.sampler is not None:
        refusal = facts.sampler.pad_refusal or facts.graph.pad_refusal
        return refusal or _tasks_refusal(facts, decision)
    if facts.collate is None:
        return Refusal("it needs PyG's DataLoader, or one of PyG's node or link loaders")
    if (refusal := decision.path_refusal) is not None:
        return Refusal(f"the loader takes the ordinary path, as {refusal.cause}", refusal.remedy)
    if facts.collate.batch_size is None:
        return Refusal("the loader's batch_sampler has no batch_size to fix the number of graphs")
    return None


# The device engine


def _with_engine(facts: Facts, on_host: Decision) -> Decision:
    """The decision for the device engine if it applies, and otherwise `on_host` with the reason."""
    wanted = facts.options.engine
    if wanted == "device" and not facts.device.has_streams:
        warning = f"engine='device' needs a GPU, so on {facts.device.type} the host samples"
        return replace(on_host, warnings=(("engine", warning),))
    if wanted == "host" or not facts.device.has_streams:
        return on_host

    refusal = _why_not_on_device(facts, on_host)
    if refusal is None and facts.sampler is not None:
        return _device_engine(facts, facts.sampler, on_host)
    has_failed = facts.obstacle is not None and facts.obstacle.is_failure
    if wanted == "device":
        error_type = RuntimeError if has_failed else ValueError
        raise error_type(f"engine='device' cannot apply: {refusal}")
    warnings = (("engine", f"The host engine takes over: {refusal}"),) if has_failed else ()
    return replace(on_host, device_refusal=refusal, warnings=warnings)


def _why_not_on_device(facts: Facts, on_host: Decision) -> Refusal | None:
    """Why not the device engine. What has no remedy comes first, so that no remedy is in vain."""
    sampler, device = facts.sampler, facts.device
    if sampler is None or sampler.path_refusal is not None:
        return _tasks_refusal(facts, on_host)
    if refusal := sampler.device_refusal or facts.graph.direct_refusal:
        return refusal
    if sampler.has_hook:
        return Refusal("the loader's transform_sampler_output needs the sample on the host")
    if refusal := _direct_refusal(facts, sampler) or facts.graph.device_refusal:
        return refusal
    if refusal := _tasks_refusal(facts, on_host):
        return refusal
    if not device.has_triton:
        return Refusal("it needs Triton, which comes with torch's GPU builds on Linux")
    if facts.options.engine is None and device.is_rocm:
        return Refusal("it has never run on ROCm, where its cached gather does not compile")
    if facts.options.engine is None and device.type != "cuda":
        cause = f"it has never run on {device.type.upper()}"
        return Refusal(cause, "Pass engine='device' to try it")
    return None if facts.obstacle is None else facts.obstacle.refusal


def _device_engine(facts: Facts, sampler: SamplerFacts, on_host: Decision) -> Decision:
    """The host's decision, changed to sample on the device and with no threads."""
    background_depth = 1 if facts.options.background else 0
    depth = facts.options.depth or 2 + background_depth  # one being sampled, and one gathered
    making_depth = 0 if sampler.has_own_negatives else depth - background_depth
    return replace(
        on_host,
        engine="device",
        threads=0,
        depth=depth,
        making_depth=making_depth,
        background_depth=background_depth,
    )


# The feature cache


def _with_cache(facts: Facts, decision: Decision) -> Decision:
    """Adds whether the `feature_cache` that was given is used, or a warning that it is not."""
    sampler = facts.sampler
    would_cache_on_gpu = sampler is not None and not (sampler.path_refusal or sampler.has_transform)
    if facts.device.type == "cpu" and would_cache_on_gpu:
        return decision  # no warning, so that a script for the GPU runs quietly in CI
    if sampler is None or decision.path != "graph":
        cause = f"the loader takes the {decision.path} path"
        refusal: Refusal | None = Refusal(
            f"{cause} ({decision.reason})" if decision.reason else cause
        )
    else:
        refusal = _direct_refusal(facts, sampler) or facts.graph.cache_refusal
    if refusal is None:
        return replace(decision, uses_cache=True)
    warning = "feature_cache", f"feature_cache has no effect: {refusal}"
    return replace(decision, cache_refusal=refusal, warnings=(*decision.warnings, warning))
