"""The examples and the code in the docs."""

import functools
import importlib
import re
import runpy
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric
from support import ROOT, WITH_PYG_LIB

import pyg_prefetch


@pytest.fixture
def printed(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(output, label):
    return float(re.search(rf"^{label}: (\d\.\d{{3}})$", output, re.M)[1])


@pytest.fixture
def example(printed):
    return lambda *args, metric="accuracy": figure(printed(*args), f"test {metric}")


@pytest.mark.small_graphs
@pytest.mark.parametrize(
    ("name", "least", "path"),
    [
        ("node_classification", 0.85, r"graph path: .* threads"),
        ("link_prediction", 0.58, "graph path"),
        ("graph_classification", 0.95, "collate path"),
    ],
)
def test_example_learns(printed, name, least, path):
    output = printed(name)
    assert figure(output, "test accuracy") >= least
    assert re.search(path, output)


@pytest.mark.small_graphs
@pytest.mark.parametrize(
    ("name", "metric", "low", "high"),
    [
        ("disjoint_subgraphs", "accuracy", 0.7, 1),
        ("temporal_ratings", "RMSE", 0, 0.55),
        ("recommender", "recall", 0.45, 1),
        ("relational", "ROC-AUC", 0.8, 0.95),  # any higher, and later orders have leaked
    ],
)
def test_sampling_modes_train_as_well_as_pyg_lib(printed, monkeypatch, name, metric, low, high):
    if name == "relational":
        pytest.importorskip("torch_frame")
    output = printed(name)
    ours = figure(output, f"test {metric}")
    assert low < ours < high
    if name == "relational":
        assert ours > figure(output, "without the graph") + 0.15
    if WITH_PYG_LIB:
        for cls in ("NeighborLoader", "LinkNeighborLoader"):
            monkeypatch.setattr(pyg_prefetch, cls, getattr(torch_geometric.loader, cls))
        assert figure(printed(name), f"test {metric}") == pytest.approx(ours, abs=0.08)


@pytest.mark.small_graphs
@pytest.mark.parametrize("loader", ["saint", "shadow", "hgt", "cluster"])
def test_subgraph_example_learns(printed, loader):
    if loader == "cluster":
        pytest.importorskip("pymetis")
    output = printed("subgraph_loaders", f"--loader={loader}")
    assert figure(output, "test accuracy") >= 0.88
    assert ("ordinary path" if loader == "cluster" else "graph path") in output


@pytest.fixture
def traces(monkeypatch):
    """The graphs that `torch.compile` has traced. It then runs them without compiling."""
    graphs, compile_ = [], torch.compile

    def count(module, inputs):
        graphs.append(module)
        return module

    monkeypatch.setattr(torch, "compile", lambda m, mode, **k: compile_(m, backend=count, **k))
    return graphs


def test_padded_example_is_traced_once(example, traces):
    assert example("fixed_shapes") >= 0.75
    assert len(traces) == 1


def test_molecules_example_learns_and_is_traced_once(printed, traces):
    output = printed("molecules", "--compile")
    assert figure(output, "test RMSE") < 0.6 * figure(output, "RMSE of a constant")
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("name", "loss", "args"),
    [
        ("node_classification", "cross_entropy", ["--batch-size=4"]),
        ("link_prediction", "binary_cross_entropy_with_logits", ["--hold-out"]),
    ],
)
def test_engines_give_the_same_losses(gpu, triton, printed, monkeypatch, name, loss, args):
    toy, function, losses = importlib.import_module("toy"), getattr(F, loss), []
    monkeypatch.setattr(toy, "communities", functools.partial(toy.communities, 32, 4, 2))
    monkeypatch.setattr(F, "dropout", lambda x, *_, **__: x)  # the simulator has no generator
    monkeypatch.setattr(F, loss, lambda *a: losses.append(function(*a)) or losses[-1])
    for engine in ("host", "device"):
        output = printed(name, *args, "--epochs=2", f"--device={gpu}", f"--engine={engine}")
        assert f"{engine} engine" in output
    host, device = torch.stack(losses).detach().cpu().chunk(2)
    assert len(host.unique()) > 1
    torch.testing.assert_close(device, host)  # a GPU adds up in no fixed order


def test_gpu_benchmark_prints_its_tables(sim, triton, monkeypatch, capsys):
    """It takes no `gpu`, as PyG's prefetcher is among its contenders, and races."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(torch.nn, "Conv2d", lambda *_: torch.nn.Linear(8, 1))  # sim-xpu has none
    sizes = "--scale=0.0003 --batches=1 --batch-size=1 --hidden=4 --rounds=1 --workers=0"
    importlib.import_module("gpu").main([f"--device={sim}:0", "--cases=small", *sizes.split()])
    output = capsys.readouterr().out
    for row in ("ceiling", "host engine", "device engine, padded", "pinned images"):
        assert re.search(rf"^\| {row}.* \d+\.\d\d \|", output, re.M)


def test_cache_benchmark_prints_its_hit_rates(monkeypatch, capsys):
    """It reaches into the cache, so a renamed private name would break it unnoticed."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    data = importlib.import_module("graphs").communities(nodes=200, degree=3)
    importlib.import_module("cache").study("tiny", data, [2], torch.arange(20))
    rates = dict(re.findall(r"(\d+)% cached: +([\d.]+)% hits", capsys.readouterr().out))
    assert float(rates["0"]) == 0 < float(rates["20"]) <= float(rates["100"]) == 100


def test_links_benchmark_prints_the_cost_of_both_defaults(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    links = importlib.import_module("links")
    monkeypatch.setitem(links.SHAPES, "small", links.SHAPES["small"]._make([200, 2000, 2, [2]]))
    for name, value in {"HUB_EDGES": 300, "BATCH_SIZE": 16, "BATCHES_PER_EPOCH": 1}.items():
        monkeypatch.setattr(links, name, value)
    links.cost(types.SimpleNamespace(rounds=1))
    output = capsys.readouterr().out
    for case in ("features", "features, negatives by degree", "features, hub"):
        assert re.search(rf"^{case}: .* both defaults [+-]\d", output, re.M)


def test_overhead_benchmark_leaves_its_batch_alone(monkeypatch):
    """It too uses a private name. Every round has to time the same batch."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    overhead = importlib.import_module("overhead")
    batch = overhead.many_small_tensors(types=2, each=3)
    overhead.rebuild(batch)
    assert [len(store) for store in batch.node_stores] == [3, 3]


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_lightning_example_learns(example, monkeypatch):
    pytest.importorskip("lightning")
    if torch.accelerator.device_count() > 1:
        pytest.skip("Lightning would start pytest again for each device")
    assert example("with_lightning") >= 0.75


@pytest.mark.parametrize("name", ["ogbn-products", "ogbn-mag", "ogbn-proteins"])
def test_ogb_layouts_load(example, monkeypatch, name):
    """The real sets are gigabytes, so a tiny one in each of ogb's layouts stands in."""
    ids = np.arange(40)
    edges, x, y = np.stack([ids, ids]), np.eye(2, dtype=np.float32)[ids % 2], ids[:, None] % 2
    split = {"train": ids[:20], "test": ids[20:]}
    item = {"edge_index": edges, "node_feat": x}, y
    if name == "ogbn-mag":
        cites = {("paper", "cites", "paper"): edges}
        item = {"node_feat_dict": {"paper": x}, "edge_index_dict": cites}, {"paper": y}
        split = {part: {"paper": nodes} for part, nodes in split.items()}
    elif name == "ogbn-proteins":
        item = {"edge_index": edges, "edge_feat": x}, x.astype(np.int64)

    class Dataset(list):
        def __init__(self, name, root):
            super().__init__([item])
            self.get_idx_split = lambda: split

    module = types.SimpleNamespace(NodePropPredDataset=Dataset)
    monkeypatch.setitem(sys.modules, "ogb.nodeproppred", module)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    metric = "ROC-AUC" if name == "ogbn-proteins" else "accuracy"
    assert example("node_classification", "--dataset", name, metric=metric) == 1


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES}


@pytest.mark.small_graphs
@pytest.mark.parametrize("page", [page for page in PAGES if CODE[page]], ids=lambda p: p.name)
@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_code_in_the_docs_runs(page, monkeypatch, tmp_path):
    for name in ("lightning", "accelerate", "torchdata", "pymetis"):
        if any(name in block for block in CODE[page]):
            pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in CODE[page]:
        exec(compile(block, page.name, "exec"), vars(module))
    assert "PrefetchLoader" in vars(module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
