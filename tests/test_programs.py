"""The examples, the self-test and the code in the docs."""

import re
import runpy
import sys
import types

import numpy as np
import pytest
import torch
from support import ROOT

from pyg_prefetch import PrefetchLoader, _selftest
from pyg_prefetch._graph.layout import Layout


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def score(name, *args, metric="accuracy"):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        last = capsys.readouterr().out.splitlines()[-1]
        return float(re.fullmatch(rf"test {metric}: (\d\.\d{{3}})", last)[1])

    return score


@pytest.mark.small_graphs
@pytest.mark.parametrize(
    ("name", "least"),
    [("node_classification", 0.85), ("link_prediction", 0.58), ("graph_classification", 0.95)],
)
def test_example_learns(example, name, least):
    assert example(name) >= least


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


@pytest.fixture
def small_selftest(monkeypatch):
    sizes = {"_NODES": 2000, "_EDGES": 9000, "_BATCHES": 6, "_BATCH_SIZE": 50, "_DELAY_SIZE": 8}
    sizes["_DELAY_SECONDS"] = 1e-4
    for name, value in sizes.items():
        monkeypatch.setattr(_selftest, name, value)


def test_selftest_passes(device, small_selftest, monkeypatch, capsys, request):
    if request.config.getoption("--device"):  # PyG's prefetcher races, which is not our fault
        monkeypatch.setattr(_selftest, "_time", lambda *_: None)
    assert _selftest.main(["--device", str(device)]) == 0
    assert capsys.readouterr().out.count("right") == 5


def test_selftest_fails_on_a_wrong_batch(small_selftest, monkeypatch, capsys):
    batch = Layout.batch
    monkeypatch.setattr(Layout, "batch", lambda *args: batch(*args).apply(torch.neg, "x"))
    assert _selftest.main(["--device", "cpu"]) == 1
    assert "6 of 6 WRONG" in capsys.readouterr().out


def test_selftest_fails_without_the_wait(sim, small_selftest, monkeypatch):
    monkeypatch.setattr(getattr(torch, sim).Stream, "wait_event", lambda *_: None)
    monkeypatch.setattr(_selftest, "_time", lambda *_: None)
    assert _selftest.main(["--device", sim]) == 1


def test_selftest_delays_the_copies_and_the_reads(sim, monkeypatch):
    """On a fast GPU a missing wait shows only if the copy is late."""
    streams, module = [], getattr(torch, sim)
    monkeypatch.setattr(
        _selftest, "_delay", lambda _: lambda: streams.append(module.current_stream())
    )
    batch = dict.fromkeys(("x", "edge_index", "n_id", "e_id"), torch.ones(1))
    loader = PrefetchLoader([batch] * 12, sim)
    _selftest._read_late(loader)
    assert set(streams) == {loader.device_helper.stream, module.current_stream()}


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES}


@pytest.mark.small_graphs
@pytest.mark.parametrize("page", [page for page in PAGES if CODE[page]], ids=lambda p: p.name)
@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_code_in_the_docs_runs(page, monkeypatch, tmp_path):
    for name in ("lightning", "accelerate", "torchdata"):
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
