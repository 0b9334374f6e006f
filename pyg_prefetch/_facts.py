"""The facts from which `decide` chooses how an epoch runs. They are plain data.

A field whose name ends in `refusal` is None if nothing stands in the way.
"""

from dataclasses import dataclass
from typing import Literal

from ._options import Options
from ._refusal import Obstacle, Refusal

SamplerName = Literal["built-in", "PyG", "custom"]


@dataclass(frozen=True)
class DeviceFacts:
    """The device that the batches go to, and the machine around it."""

    type: str = "cpu"
    has_streams: bool = False  # true of GPUs
    has_triton: bool = False
    is_rocm: bool = False  # AMD's GPUs have the type "cuda" too
    cores: float = 1  # this rank's share of the machine's


@dataclass(frozen=True)
class LoaderFacts:
    """What holds for a loader of any class, and for the wrapper around it."""

    class_name: str = "DataLoader"
    can_use_workers: bool = True  # whether `num_workers` would divide its data set among them
    num_workers: int = 0
    has_persistent_workers: bool = False
    has_worker_init_fn: bool = False
    has_state: bool = False  # whether it has a `state_dict` of its own
    has_cache: bool = False  # whether the wrapper was given a `feature_cache`
    has_own_transfer: bool = False  # whether the wrapper's class overrides `non_blocking_transfer`


@dataclass(frozen=True)
class SamplerFacts:
    """What a `Sampler` says of itself, and of the loader that it was found in."""

    name: SamplerName = "built-in"
    is_built_in: bool = True  # whether it is ours, unchanged, and so can sample a `Task`
    is_users_choice: bool = False  # whether the user passed it to a loader as an object
    is_given: bool = False  # the same, for PyG's sampler too
    is_our_class: bool = True  # whether the loader is of one of our classes
    has_back_end: bool = True  # whether it can run with the packages that are installed
    path_refusal: Refusal | None = None  # why the graph path cannot promise the same batches
    swap_refusal: Refusal | None = None  # why no built-in sampler can stand in for it
    # Why not the device engine, and why not `pad=True`. These two hold for the built-in sampler,
    # even if that has yet to stand in.
    device_refusal: Refusal | None = None
    pad_refusal: Refusal | None = None

    has_transform: bool = False  # the loader's own
    has_hook: bool = False  # its `transform_sampler_output`
    has_own_negatives: bool = False  # whether the user's own class draws the negatives
    filters_in_workers: bool = False  # whether its workers would run the transform and the hook
    has_fanout: bool = True  # whether `stats` may suggest a smaller fan-out
    estimated_batch_bytes: float = float("inf")  # infinite if there is no estimate


@dataclass(frozen=True)
class GraphFacts:
    """What a loader's graph and its attributes allow."""

    is_small: bool = False  # whether it more or less stays in the CPU's caches
    is_behind_user_code: bool = False  # whether the user's code reads rows, as in a `FeatureStore`
    direct_refusal: Refusal | None = None  # why batches must be whole on the host first
    pad_refusal: Refusal | None = None  # why not `pad=True`
    device_refusal: Refusal | None = None  # why not the device engine
    cache_refusal: Refusal | None = None  # why a `feature_cache` would have no effect


@dataclass(frozen=True)
class CollateFacts:
    """What is known about one of PyG's `DataLoader`s before anything is read from it."""

    # Why the loader does not simply collate its data set's items with PyG's `Collater`, if so.
    customisation: str = ""
    # "storage": an `InMemoryDataset` whose items are plain slices of its tensors.
    # "list": a list or tuple. "code": a data set that may run the user's code to give an item.
    items_from: Literal["storage", "list", "code"] = "code"
    batch_size: int | None = None  # None if the batch sampler states none
    estimated_batch_bytes: float = 0.0  # 0 if only reading an item could tell


@dataclass(frozen=True)
class Facts:
    """All that the decision depends on."""

    options: Options
    device: DeviceFacts = DeviceFacts()
    loader: LoaderFacts = LoaderFacts()
    sampler: SamplerFacts | None = None  # if the loader samples from one graph
    graph: GraphFacts = GraphFacts()  # that graph's
    collate: CollateFacts | None = None  # if the loader joins many graphs
    obstacle: Obstacle | None = None  # what an attempt to set this epoch up has run into
