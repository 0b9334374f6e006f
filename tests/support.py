"""Small graphs, fake sources and comparisons that several test files share."""

import io
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.typing
from hypothesis import settings
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

from pyg_prefetch import PrefetchLoader

ROOT = Path(__file__).parent.parent
WITH_PYG_LIB = torch_geometric.typing.WITH_PYG_LIB
needs_pyg_lib = pytest.mark.skipif(not WITH_PYG_LIB, reason="needs pyg-lib")
needs_torch_sparse = pytest.mark.skipif(
    not torch_geometric.typing.WITH_TORCH_SPARSE, reason="needs torch-sparse"
)
WRITES = ("author", "writes", "paper")


def graph(nodes=200, edges=1500, width=8, seed=0, **more):
    """Returns a random `Data` with `width` features per node, and any `more` attributes."""
    generator = torch.Generator().manual_seed(seed)
    return Data(
        x=torch.randn(nodes, width, generator=generator),
        edge_index=torch.randint(nodes, (2, edges), generator=generator),
        edge_attr=torch.randn(edges, 3, generator=generator),
        y=torch.arange(nodes) % 5,
        **more,
    )


def hetero_graph():
    """Returns a random `HeteroData` of papers, authors, and venues that have no features."""
    generator = torch.Generator().manual_seed(0)
    data = HeteroData()
    data["paper"].x = torch.randn(120, 8, generator=generator)
    data["paper"].y = torch.arange(120)
    data["author"].x = torch.randn(70, 4, generator=generator)
    data["venue"].num_nodes = 5
    for edge_type in (WRITES, ("paper", "cites", "paper"), ("venue", "prints", "paper")):
        source_type, _, target_type = edge_type
        sources = torch.randint(data[source_type].num_nodes, (400,), generator=generator)
        targets = torch.randint(data[target_type].num_nodes, (400,), generator=generator)
        data[edge_type].edge_index = torch.stack([sources, targets])
        data[edge_type].edge_attr = torch.randn(400, 2, generator=generator)
    data["paper", "rev_writes", "author"].edge_index = data[WRITES].edge_index.flip(0)
    data.year = torch.tensor([2020])
    return data


def with_pygs_meaning(loader):
    """Turns off the two defaults in which our link loader differs from PyG's."""
    if hasattr(loader, "true_negatives"):
        loader.exclude_seed_edges = loader.true_negatives = False
    return loader


def numbered(count=6, size=4):
    """Returns `count` batches, each a tensor filled with its own position. See `numbers`."""
    return [torch.full((size,), float(i)) for i in range(count)]


def numbers(batches):
    """Returns the number that each of the `numbered` batches holds."""
    # Every read is queued before `int` waits for the device, since a wait would hide a race.
    maxima = [batch.max() for batch in batches]
    return [int(maximum) for maximum in maxima]


class Source:
    """A loader whose epochs are calls of a generator function."""

    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


class Adding(PrefetchLoader):
    """A subclass that adds a key of its own to the saved state."""

    def state_dict(self):
        return {**super().state_dict(), "note": 3}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.note = state["note"]


def through_a_file(state):
    """Returns `state` as `torch.load` gives it back with `weights_only=True`."""
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def repeatable(max_examples, **more):
    """Returns Hypothesis settings that try the same examples on every run, with no time limit."""
    return settings(
        max_examples=max_examples, derandomize=True, deadline=None, database=None, **more
    )


def snapshot(value, device=None):
    """Copies a batch into nested lists that `same` can compare, without waiting for the device.

    If `device` is given, it asserts that every tensor is there.
    """
    if isinstance(value, torch.Tensor):
        assert device is None or value.device == device
        return value.detach().clone()
    if isinstance(value, BaseData):
        stores = [list(store.items()) for store in value.stores]
        return [type(value), snapshot(stores, device)]
    if isinstance(value, dict):
        return [type(value), snapshot(list(value.items()), device)]
    if isinstance(value, list | tuple):
        return [type(value), *(snapshot(child, device) for child in value)]
    return value


def read(batches, device=None):
    """Returns a `snapshot` of each batch, taken as the batch arrives."""
    return [snapshot(batch, device) for batch in batches]


def same(a, b):
    """Returns whether two snapshots are equal bit for bit, in types, order and values."""
    if isinstance(a, torch.Tensor):
        if not (isinstance(b, torch.Tensor) and (a.dtype, a.shape) == (b.dtype, b.shape)):
            return False
        return a.numel() == 0 or torch.equal(_bytes_of(a), _bytes_of(b))
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return a == b


def _bytes_of(tensor):
    """Returns the values of `tensor` as bytes on the host, in which form NaN equals NaN."""
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return on_host.flatten().view(torch.uint8)


def seeded(loader, device=None, epochs=1, seed=0):
    """Seeds torch's RNG, and returns a list of snapshots for each of `epochs` epochs."""
    torch.manual_seed(seed)
    return [read(loader, device) for _ in range(epochs)]


def our_threads():
    """Returns the package's threads that are alive."""
    return [t for t in threading.enumerate() if t.name.startswith("pyg_prefetch")]


def run_python(*args, code=None, env=None, cwd=None, timeout=240):
    """Runs a fresh interpreter with `args`, or on `code`, and returns what it printed.

    It must exit with 0. It can import the tests' helpers, and gets `env` on top of our environment.
    """
    command = [sys.executable, *map(str, args)]
    if code:
        command += ["-c", textwrap.dedent(code)]
    env = {**os.environ, **(env or {})}
    paths = [str(ROOT / "tests")]
    if env.get("PYTHONPATH"):
        paths.append(env["PYTHONPATH"])
    env["PYTHONPATH"] = os.pathsep.join(paths)
    done = subprocess.run(
        command, capture_output=True, text=True, env=env, cwd=cwd, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def two_ranks(script, *args, cwd=None):
    """Runs `script` under torchrun on two ranks, which talk over the loopback interface."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return run_python(*launch, script, *args, env=env, cwd=cwd)
