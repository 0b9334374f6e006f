"""Small graphs, fake sources and comparisons that several test files share."""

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
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

ROOT = Path(__file__).parent.parent
WITH_PYG_LIB = torch_geometric.typing.WITH_PYG_LIB
needs_pyg_lib = pytest.mark.skipif(not WITH_PYG_LIB, reason="needs pyg-lib")
needs_torch_sparse = pytest.mark.skipif(
    not torch_geometric.typing.WITH_TORCH_SPARSE, reason="needs torch-sparse"
)
WRITES = ("author", "writes", "paper")


def graph(nodes=200, edges=1500, width=8, seed=0, **more):
    generator = torch.Generator().manual_seed(seed)
    return Data(
        x=torch.randn(nodes, width, generator=generator),
        edge_index=torch.randint(nodes, (2, edges), generator=generator),
        edge_attr=torch.randn(edges, 3, generator=generator),
        y=torch.arange(nodes) % 5,
        **more,
    )


def hetero_graph():
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    data["paper"].x = torch.randn(120, 8, generator=generator)
    data["paper"].y = torch.arange(120)
    data["author"].x = torch.randn(70, 4, generator=generator)
    data["venue"].num_nodes = 5
    for kind in (WRITES, ("paper", "cites", "paper"), ("venue", "prints", "paper")):
        ends = [torch.randint(data[k].num_nodes, (400,), generator=generator) for k in kind[::2]]
        data[kind].edge_index = torch.stack(ends)
        data[kind].edge_attr = torch.randn(400, 2, generator=generator)
    data["paper", "rev_writes", "author"].edge_index = data[WRITES].edge_index.flip(0)
    data.year = torch.tensor([2020])
    return data


def numbered(count=6, size=4):
    return [torch.full((size,), float(i)) for i in range(count)]


def numbers(batches):
    """Reads every batch before it waits for any, since a wait would hide a race."""
    return [int(total) for total in [batch.max() for batch in batches]]


class Source:
    """A loader whose epochs are calls of a generator function."""

    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def snapshot(value, device=None):
    """Copies a batch into plain containers without waiting; its tensors must be on `device`."""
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
    return [snapshot(batch, device) for batch in batches]


def same(a, b):
    """Whether two snapshots are equal bit for bit, in types, order and values."""
    if isinstance(a, torch.Tensor):
        if not (isinstance(b, torch.Tensor) and (a.dtype, a.shape) == (b.dtype, b.shape)):
            return False
        a, b = (torch.empty(t.shape, dtype=t.dtype).copy_(t).flatten() for t in (a, b))
        return not len(a) or torch.equal(a.view(torch.uint8), b.view(torch.uint8))
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(same, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b


def seeded(loader, device=None, epochs=1, seed=0):
    torch.manual_seed(seed)
    return [read(loader, device) for _ in range(epochs)]


def our_threads():
    return [t for t in threading.enumerate() if t.name.startswith("pyg_prefetch")]


def run_python(*args, code=None, env=None, cwd=None, timeout=240):
    """Returns the output of a fresh interpreter, which must exit with 0."""
    command = [sys.executable, *map(str, args)] + (["-c", textwrap.dedent(code)] if code else [])
    env = {**os.environ, **(env or {})}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), env.get("PYTHONPATH")]))
    done = subprocess.run(
        command, capture_output=True, text=True, env=env, cwd=cwd, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def two_ranks(script, *args, cwd=None):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return run_python(*launch, script, *args, env=env, cwd=cwd)
