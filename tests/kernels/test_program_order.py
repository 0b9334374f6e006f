"""The Triton kernels give the host's batches in whatever order their programs run.

The interpreter runs programs from first to last, and a tiny graph needs only one. Either hides a
race. So these tests make the blocks small, and run the programs backwards.
"""

import importlib

import pytest
import torch
from support import WRITES, graph, hetero_graph, same, seeded
from torch_geometric.data import Data

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, PrefetchLoader
from pyg_prefetch._large_graph.gpu import launches

BLOCK = 16
SAMPLING_KERNELS = ["label_seeds", "count_edges", "choose_edges", "count_nodes", "label_nodes"]
SAMPLING_KERNELS += ["write_edges", "write_nodes"]


@pytest.fixture
def small_blocks(sim, triton, monkeypatch):
    monkeypatch.setattr(launches, "BLOCK", BLOCK)


@pytest.fixture
def most_programs(small_blocks):
    """Reverses the programs, and gives the most that each kernel has had in one launch."""
    with importlib.import_module("simacc.interpreter").reversed_programs() as found:
        yield found


def assert_engines_agree(loader, gpu):
    on_device, on_host = (PrefetchLoader(loader, gpu, engine=name) for name in ("device", "host"))
    assert same(seeded(on_device), seeded(on_host))
    assert on_device.stats.engine == "device"


def sparse_graph_loader(fanouts, **options):
    """One batch, in which seeds repeat and many edges share a source."""
    data = Data(edge_index=graph(100, 400).edge_index, num_nodes=100)
    return NeighborLoader(data, fanouts, torch.arange(20) % 17, batch_size=20, **options)


@pytest.mark.parametrize(
    ("fanouts", "replace"), [([2, 1], False), ([3], True), ([-1], False)], ids=str
)
def test_every_sampling_kernel_with_several_programs(gpu, most_programs, fanouts, replace):
    assert_engines_agree(sparse_graph_loader(fanouts, replace=replace), gpu)
    assert min(most_programs[name] for name in SAMPLING_KERNELS) > 1


def test_selection_sampling(gpu, most_programs):
    data = Data(edge_index=torch.stack([torch.arange(210) % 50, torch.arange(210) % 3]))
    data.num_nodes = 50
    assert_engines_agree(NeighborLoader(data, [34], torch.arange(3), batch_size=3), gpu)
    assert most_programs["choose_edges"] > 1


def test_links_in_a_heterogeneous_graph(gpu, most_programs):
    data = hetero_graph().edge_type_subgraph([WRITES, ("paper", "rev_writes", "author")])
    data = data.to(gpu, "x", "y", "edge_attr")
    links = WRITES, data[WRITES].edge_index[:, :20]
    loader = LinkNeighborLoader(data, [2], links, batch_size=20, exclude_seed_edges=False)
    assert_engines_agree(loader, gpu)
    assert most_programs["label_nodes"] > 1


def test_pinned_rows(gpu, most_programs):
    loader = sparse_graph_loader([1])
    loader.data.x = torch.randn(100, 999).pin_memory()
    assert_engines_agree(loader, gpu)
    assert most_programs["gather_rows"] > 1


@pytest.fixture
def planted_race(small_blocks, monkeypatch):
    racy = importlib.import_module("planted_race").label_nodes
    monkeypatch.setattr("pyg_prefetch._kernels.device.label_nodes", racy)


def test_planted_race_hides_while_programs_run_in_order(gpu, planted_race):
    assert_engines_agree(sparse_graph_loader([2]), gpu)


def test_planted_race_is_caught_when_they_run_backwards(gpu, planted_race, most_programs):
    with pytest.raises(RuntimeError, match="differ"):  # the engine's own comparison is the first
        assert_engines_agree(sparse_graph_loader([2]), gpu)
