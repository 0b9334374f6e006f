"""`decide` as a table: no device, thread or batch is involved."""

from dataclasses import FrozenInstanceError, replace

import pytest

from pyg_prefetch._decision import decide
from pyg_prefetch._facts import (
    CollateFacts,
    DeviceFacts,
    Facts,
    GraphFacts,
    LoaderFacts,
    SamplerFacts,
)
from pyg_prefetch._options import Options
from pyg_prefetch._refusal import Obstacle, Refusal

MB = 1 << 20
CPU = DeviceFacts(cores=16)
CUDA = DeviceFacts("cuda", has_streams=True, has_triton=True, cores=16)
OURS = SamplerFacts()
PYG = SamplerFacts("PyG", is_built_in=False)
NO_BACK_END = replace(PYG, has_back_end=False)
USERS = SamplerFacts(is_users_choice=True)
CUSTOM = replace(PYG, path_refusal=Refusal("Mine is custom"), swap_refusal=Refusal("not PyG's"))
TEMPORAL = Refusal("temporal sampling runs on the host engine only")
WORKERS = LoaderFacts(num_workers=4)
CACHED = LoaderFacts(has_cache=True)
PAGEABLE = GraphFacts(device_refusal=Refusal("'x' is pageable", "Pin it"))
STORED = CollateFacts(items_from="storage", batch_size=32)


def facts(
    device=CPU, sampler=None, loader=None, graph=None, collate=None, obstacle=None, **options
):
    loader, graph = loader or LoaderFacts(), graph or GraphFacts()
    return Facts(Options(**options), device, loader, sampler, graph, collate, obstacle)


def sized(megabytes):
    return replace(OURS, estimated_batch_bytes=megabytes * MB)


TABLE = {
    "any iterable": (facts(), {"path": "ordinary", "sending_depth": 0, "threads": 8}),
    "any iterable, on a GPU": (facts(CUDA, depth=3), {"sending_depth": 3}),
    "in the background": (
        facts(CUDA, background=True),
        {"background_depth": 1, "sending_depth": 0},
    ),
    "stored graphs": (facts(collate=STORED), {"path": "collate", "resume_refusal": None}),
    "stored graphs need no workers": (
        facts(loader=WORKERS, collate=STORED),
        {"path": "collate", "starts_workers": False, "joins_on_pool": False},
    ),
    "large stored graphs": (
        facts(CUDA, loader=WORKERS, collate=replace(STORED, estimated_batch_bytes=9 * MB)),
        {"joins_on_pool": True, "making_depth": 4, "sending_depth": 1},
    ),
    "a data set's code in workers": (
        facts(loader=WORKERS, collate=CollateFacts()),
        {"path": "ordinary", "reason": "pack(dataset), or num_workers=0"},
    ),
    "which is the remedy for resuming too": (
        facts(loader=WORKERS, collate=CollateFacts()),
        {"resume_refusal": "its transform. Use pack(dataset), or num_workers=0"},
    ),
    "a data set's code is joined before it runs again": (
        facts(CUDA, collate=CollateFacts(batch_size=32), depth=3, pad=True),
        {"path": "collate", "joins_on_pool": False, "sending_depth": 3, "pads": True},
    ),
    "a list needs no workers": (
        facts(loader=WORKERS, collate=CollateFacts(items_from="list")),
        {"path": "collate", "starts_workers": False},
    ),
    "unless PyG has to join its graphs": (
        facts(loader=WORKERS, collate=STORED, obstacle=Obstacle(Refusal("'adj' is sparse"))),
        {"path": "ordinary", "starts_workers": True, "reason": "'adj' is sparse"},
    ),
    "a customised DataLoader": (
        facts(collate=CollateFacts("the loader has its own collate_fn")),
        {"path": "ordinary", "reason": "collate_fn", "resume_refusal": "StatefulDataLoader"},
    ),
    "our sampler": (
        facts(sampler=OURS),
        {"path": "graph", "engine": "host", "draws_tasks": True, "making_depth": 8, "reason": ""},
    ),
    "one that does not is replaced": (facts(sampler=NO_BACK_END), {"swaps_sampler": True}),
    "unless the user says no": (
        facts(sampler=NO_BACK_END, fast_sampling=False),
        {"sampler": "PyG"},
    ),
    "a custom sampler": (facts(sampler=CUSTOM), {"path": "ordinary", "reason": "Mine is custom"}),
    "inherited workers": (facts(sampler=OURS, loader=WORKERS), {"starts_workers": False}),
    "a hook here keeps the order": (
        facts(sampler=replace(OURS, has_hook=True)),
        {"making_depth": 0},
    ),
    "tiny batches": (facts(sampler=sized(0.1)), {"threads": 0, "leaves_gather_to_torch": True}),
    "unless threads are asked for": (facts(sampler=sized(0.1), num_threads=3), {"threads": 3}),
    "fair batches of a large graph": (facts(sampler=sized(4)), {"threads": 8}),
    "of a small graph": (facts(sampler=sized(4), graph=GraphFacts(is_small=True)), {"threads": 0}),
    "heavy ones of a small graph": (
        facts(sampler=sized(64), graph=GraphFacts(is_small=True)),
        {"threads": 8},
    ),
    "CUDA": (facts(CUDA, OURS), {"engine": "device", "threads": 0, "making_depth": 2}),
    "declined": (facts(CUDA, OURS, engine="host"), {"engine": "host", "reason": ""}),
    "pageable features": (
        facts(CUDA, OURS, graph=PAGEABLE),
        {"engine": "host", "reason": "Pin it"},
    ),
    "ROCm": (facts(replace(CUDA, is_rocm=True), OURS), {"engine": "host", "reason": "ROCm"}),
    "ROCm, insisted on": (
        facts(replace(CUDA, is_rocm=True), OURS, engine="device"),
        {"engine": "device"},
    ),
    "XPU": (facts(replace(CUDA, type="xpu"), OURS), {"reason": "XPU. Pass engine='device'"}),
    "no remedy that would be in vain": (
        facts(replace(CUDA, type="xpu"), replace(PYG, device_refusal=TEMPORAL)),
        {"device_refusal": TEMPORAL},
    ),
    "no Triton": (facts(replace(CUDA, has_triton=False), OURS), {"reason": "Triton"}),
    "an obstacle at set-up": (
        facts(CUDA, OURS, obstacle=Obstacle(Refusal("no memory"))),
        {"engine": "host", "reason": "no memory", "warnings": ()},
    ),
    "a failure at set-up": (
        facts(CUDA, OURS, obstacle=Obstacle(Refusal("it failed"), is_failure=True)),
        {"engine": "host", "warnings": "takes over: it failed"},
    ),
    "no GPU": (facts(sampler=OURS, engine="device"), {"engine": "host", "warnings": "needs a GPU"}),
    "a cache": (facts(CUDA, OURS, CACHED), {"uses_cache": True}),
    "a cache on the CPU": (facts(CPU, OURS, CACHED), {"uses_cache": False, "warnings": ()}),
    "a cache behind a transform": (
        facts(CUDA, replace(OURS, has_transform=True), CACHED),
        {"uses_cache": False, "is_direct": False, "warnings": "no effect: the loader's transform"},
    ),
    "padding": (facts(sampler=OURS, pad=True), {"pads": True}),
}


@pytest.mark.parametrize("name", TABLE)
def test_decision(name):
    given, expected = TABLE[name]
    decision = decide(given)
    for field, value in expected.items():
        found = getattr(decision, field)
        if isinstance(value, str) and value and field.endswith(("reason", "refusal", "warnings")):
            assert value in str(found)
        else:
            assert found == value, field
    assert decision.making_depth + decision.sending_depth + decision.background_depth <= (
        decision.depth
    )


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (facts(fast_sampling=True), ValueError, "not a PyG node or link loader"),
        (facts(sampler=CUSTOM, fast_sampling=True), ValueError, "not PyG's"),
        (
            facts(sampler=replace(NO_BACK_END, swap_refusal=Refusal("backward"))),
            ImportError,
            "back",
        ),
        (facts(pad=True), ValueError, "pad=True cannot apply"),
        (facts(loader=WORKERS, collate=CollateFacts(), pad=True), ValueError, "pack"),
        (facts(collate=CollateFacts(), pad=True), ValueError, "no batch_size"),
        (facts(CUDA, OURS, graph=PAGEABLE, engine="device"), ValueError, "pageable. Pin it"),
        (
            facts(CUDA, OURS, obstacle=Obstacle(Refusal("it failed"), True), engine="device"),
            RuntimeError,
            "it failed",
        ),
    ],
)
def test_option_that_cannot_apply(given, error, message):
    with pytest.raises(error, match=message):
        decide(given)


def test_decision_is_frozen_and_printable():
    decision = decide(facts(CUDA, OURS, graph=PAGEABLE))
    assert "device_refusal: 'x' is pageable. Pin it" in str(decision).splitlines()
    with pytest.raises(FrozenInstanceError):
        decision.engine = "device"
