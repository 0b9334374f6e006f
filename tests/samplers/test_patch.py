"""After `patch_pyg`, PyG's own sampler is the built-in one, with or without a back end."""

import copy
import inspect
import io
import pickle
import warnings

import pytest
import torch
import torch_geometric.typing
from support import WRITES, graph, hetero_graph, read, run_python, same, seeded, with_pygs_meaning
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.sampler import BidirectionalNeighborSampler, NeighborSampler, NodeSamplerInput
from torch_geometric.testing import MyFeatureStore, MyGraphStore

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader, patch_pyg

SEEDS = NodeSamplerInput(None, torch.arange(10))


def rich_graph():
    data = graph(time=torch.arange(200) % 7, edge_time=torch.arange(1500) % 11)
    data.cost = (torch.arange(1500) % 3).float()
    return data


def timed_hetero_graph():
    data = hetero_graph()
    for store in data.edge_stores:
        store.time = torch.arange(400) % 9
    return data


def stores():
    features, edges, data = MyFeatureStore(), MyGraphStore(), graph()
    features.put_tensor(data.x, group_name="v", attr_name="x", index=None)
    edges.put_edge_index(tuple(data.edge_index), ("v", "to", "v"), "coo", size=(200, 200))
    return features, edges


def nodes(make_data, **options):
    """Returns a function that builds a node loader from a module: PyG's, or ours."""
    return lambda module: module.NeighborLoader(
        make_data(), [3, 2], batch_size=64, shuffle=True, **options
    )


def links(**options):
    def build(module):
        data = rich_graph()
        pairs = data.edge_index[:, :60]
        return with_pygs_meaning(
            module.LinkNeighborLoader(data, [3], pairs, batch_size=20, **options)
        )

    return build


CASES = {
    "plain": nodes(graph),
    "replace": nodes(graph, replace=True),
    "induced": nodes(graph, subgraph_type="induced"),
    "bidirectional": nodes(graph, subgraph_type="bidirectional"),
    "disjoint": nodes(graph, disjoint=True),
    "node times": nodes(rich_graph, time_attr="time"),
    "edge times": nodes(
        rich_graph,
        time_attr="edge_time",
        input_time=torch.full((200,), 5),
        temporal_strategy="last",
    ),
    "weights": nodes(rich_graph, weight_attr="cost", replace=True),
    "weights, induced": nodes(rich_graph, weight_attr="cost", subgraph_type="induced"),
    "hetero": nodes(hetero_graph, input_nodes="paper"),
    "hetero edge times": nodes(
        timed_hetero_graph, input_nodes="paper", time_attr="time", input_time=torch.full((120,), 4)
    ),
    "stores": nodes(stores, input_nodes="v"),
    "links": links(neg_sampling_ratio=1.0),
    "timed links": links(time_attr="edge_time", edge_label_time=torch.full((60,), 6)),
}


def sampled(sampler):
    """What a sampler gives for `SEEDS` after seeding, or the error that it raises."""
    torch.manual_seed(0)
    try:
        output = sampler.sample_from_nodes(SEEDS)
    except ImportError as error:
        return str(error)
    return [output.node, output.row, output.col, output.edge]


def is_built_in(sampler, data, **options):
    reference = ours.NeighborSampler(data, sampler.num_neighbors, **options)
    return same(sampled(sampler), sampled(reference))


def by_name(batches):
    """The attributes of each batch, in a form that ignores their order."""
    torch.manual_seed(0)
    return read([sorted(store.items()) for store in batch.stores] for batch in batches)


@pytest.mark.parametrize("case", CASES)
def test_bare_loader_gives_the_batches_of_our_class(case):
    with patch_pyg(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pyg-lib")
        patched = CASES[case](pyg)
    assert same(by_name(patched), by_name(CASES[case](ours)))


@pytest.mark.parametrize("case", CASES)
def test_wrapped_loader_gives_the_batches_and_states_of_fast_sampling(case, device, monkeypatch):
    with patch_pyg():
        patched = PrefetchLoader(CASES[case](pyg), device, engine="host")
    # Without pyg-lib, PyG would refuse to build the reference for edge times and weights.
    monkeypatch.setattr(torch_geometric.typing, "WITH_EDGE_TIME_NEIGHBOR_SAMPLE", True)
    monkeypatch.setattr(torch_geometric.typing, "WITH_WEIGHTED_NEIGHBOR_SAMPLE", True)
    fast = PrefetchLoader(CASES[case](pyg), device, engine="host", fast_sampling=True)
    assert same(seeded(patched, device), seeded(fast, device))
    assert (patched.stats.path, patched.stats.sampler) == ("graph", "built-in")

    batches = iter(fast)
    next(batches)
    patched.load_state_dict(fast.state_dict())
    rest = read(batches, device)
    assert rest
    assert same(read(patched, device), rest)


def test_fast_sampling_false_gives_the_bare_batches():
    with patch_pyg():
        loader = CASES["weights"](pyg)
    wrapped = PrefetchLoader(loader, "cpu", fast_sampling=False)
    assert same(seeded(wrapped), seeded(loader))
    assert wrapped.stats.sampler == "built-in"


def test_loader_that_makes_its_own_batches_keeps_pygs_attributes():
    class Counting(pyg.NeighborLoader):
        def filter_fn(self, out):
            return super().filter_fn(out).update({"all_edges": int(self.node_sampler.colptr[-1])})

    with patch_pyg():
        wrapped = PrefetchLoader(Counting(graph(), [2], batch_size=100), "cpu")
    assert [batch.all_edges for batch in wrapped] == [1500, 1500]
    assert (wrapped.stats.path, wrapped.stats.sampler) == ("ordinary", "built-in")


@pytest.mark.parametrize("make_data", [graph, hetero_graph])
def test_sampler_has_the_class_and_attributes_that_libraries_expect(make_data):
    before = NeighborSampler(make_data(), [2, 2])
    with patch_pyg():
        patched = NeighborSampler(make_data(), [2, 2])
    assert isinstance(patched, NeighborSampler)
    for name in [*vars(before), "is_hetero", "is_temporal", "disjoint", "edge_permutation"]:
        assert same(*read([getattr(patched, name), getattr(before, name)])), name


def test_sampler_that_pyg_would_refuse_has_all_its_attributes():
    plain = NeighborSampler(rich_graph(), [2])
    with patch_pyg(), pytest.warns(UserWarning, match="'directed' argument"):
        weighted = NeighborSampler(rich_graph(), [2], weight_attr="cost", directed=False)
    assert vars(plain).keys() <= vars(weighted).keys()
    assert weighted.subgraph_type.value == "induced"


def test_nothing_else_in_pyg_changes():
    def flags():
        return {n: v for n, v in vars(torch_geometric.typing).items() if n.startswith("WITH_")}

    members, before = dict(vars(NeighborSampler)), flags()
    signature = inspect.signature(NeighborSampler)
    with patch_pyg():
        NeighborSampler(rich_graph(), [2], weight_attr="cost")
        changed = [n for n, v in vars(NeighborSampler).items() if v is not members.get(n)]
        assert changed == ["__init__"]
        assert (flags(), inspect.signature(NeighborSampler)) == (before, signature)
    assert dict(vars(NeighborSampler)) == members


def test_with_undoes_only_its_own_call_even_after_an_error():
    data = graph()

    def fail_while_patched():
        with patch_pyg():
            with patch_pyg():
                assert is_built_in(NeighborSampler(data, [2]), data)
            assert is_built_in(NeighborSampler(data, [2]), data)
            raise KeyError("from the block")

    with pytest.raises(KeyError, match="from the block"):
        fail_while_patched()
    assert not is_built_in(NeighborSampler(data, [2]), data)


def test_undoing_keeps_a_patch_that_someone_else_put_on_top(monkeypatch):
    data, calls = graph(), []
    monkeypatch.setattr(NeighborSampler, "__init__", NeighborSampler.__init__)  # to restore it
    with patch_pyg():
        inner = NeighborSampler.__init__
        NeighborSampler.__init__ = lambda *args: calls.append(1) or inner(*args)
    assert not is_built_in(NeighborSampler(data, [2]), data)
    assert calls == [1]


class Named(NeighborSampler):
    def __init__(self, data, name):
        super().__init__(data, [2])
        self.name = name


class OwnWay(NeighborSampler):
    def sample_from_nodes(self, inputs):
        return super().sample_from_nodes(inputs)


LEFT_ALONE = {
    "own way": lambda: OwnWay(graph(), [-1]),
    "backward": lambda: NeighborSampler(graph(), [-1], sample_direction="backward"),
    "bidirectional": lambda: BidirectionalNeighborSampler(graph(), [-1]),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_other_samplers_behave_as_before(name):
    before = LEFT_ALONE[name]()
    with patch_pyg():
        after = LEFT_ALONE[name]()
        assert type(after) is type(before)
        found = sampled(after)
    assert same(found, sampled(before))


def test_sampler_from_before_the_call_behaves_as_before():
    data = graph()
    earlier = NeighborSampler(data, [2])
    with patch_pyg():
        assert not is_built_in(earlier, data)


def test_subclass_that_samples_as_pyg_does_is_patched():
    data = graph()
    with patch_pyg():
        sampler = Named(data, "mine")
    for each in (sampler, pickle.loads(pickle.dumps(sampler)), copy.deepcopy(sampler)):
        assert (isinstance(each, Named), each.name) == (True, "mine")
        assert is_built_in(each, data)
    wrapped = PrefetchLoader(pyg.NodeLoader(data, sampler, batch_size=100), "cpu")
    assert (len(list(wrapped)), wrapped.stats.path) == (2, "graph")


def test_copy_has_settings_of_its_own():
    data = graph()
    with patch_pyg():
        sampler = NeighborSampler(data, [2])
    for_evaluation = copy.copy(sampler)  # as Lightning's data modules make it
    for_evaluation.num_neighbors, for_evaluation.replace = [5, 1], True
    assert is_built_in(for_evaluation, data, replace=True)
    assert is_built_in(sampler, data)


def test_data_module_of_lightning_gives_the_sampler_its_options_for_evaluation():
    pytest.importorskip("lightning")
    from torch_geometric.data.lightning import LightningNodeData

    seeds = {"input_train_nodes": SEEDS.node, "input_val_nodes": SEEDS.node}
    with patch_pyg():
        module = LightningNodeData(
            graph(), **seeds, num_neighbors=[2], eval_loader_kwargs={"num_neighbors": [3, 3]}
        )
    assert len(next(iter(module.train_dataloader())).num_sampled_edges) == 1
    assert len(next(iter(module.val_dataloader())).num_sampled_edges) == 2


class Rebuilt(NeighborSampler):
    def __reduce__(self):
        return Rebuilt, (graph(), [2])


class RebuiltByItsType(NeighborSampler):
    def __reduce__(self):
        return type(self), (graph(), [2])


@pytest.mark.parametrize("cls", [Rebuilt, RebuiltByItsType])
def test_subclass_keeps_its_own_way_to_be_pickled(cls):
    with patch_pyg():
        pickled = pickle.dumps(cls(graph(), [2]))
    sampler = pickle.loads(pickled)  # with no patch in force, as in a spawned worker
    assert isinstance(sampler, cls)
    assert is_built_in(sampler, graph())


def test_replaced_weights_are_used_and_checked():
    data = rich_graph()
    with patch_pyg():
        sampler = NeighborSampler(data, [2], weight_attr="cost")
    data.other = 2 - data.cost
    sampler.edge_weight = data.other[sampler.perm]
    assert is_built_in(sampler, data, weight_attr="other")
    sampler.edge_weight = -sampler.edge_weight
    with pytest.raises(ValueError, match=r"edge_weight.* has a value that is negative"):
        sampler.sample_from_nodes(SEEDS)


def test_bad_input_is_named():
    with patch_pyg():
        with pytest.raises(IndexError, match="ends at node 9, which is out of range"):
            NeighborSampler(Data(edge_index=torch.tensor([[0], [9]]), num_nodes=2), [1])
        with pytest.raises(ValueError, match=r"'cost'.* negative"):
            NeighborSampler(graph(cost=-torch.ones(1500)), [1], weight_attr="cost")
        sampler = NeighborSampler(hetero_graph(), [1])
    with pytest.raises(IndexError, match="out of range"):
        sampler.sample_from_nodes(NodeSamplerInput(None, torch.tensor([70]), None, WRITES[0]))
    with pytest.raises(ValueError, match="backward"):
        type(sampler)(graph(), [1], sample_direction="backward")


def test_saved_sampler_needs_no_patch():
    data, file = rich_graph(), io.BytesIO()
    with patch_pyg():
        torch.save(NeighborSampler(data, [2], weight_attr="cost"), file)
    file.seek(0)
    assert is_built_in(torch.load(file, weights_only=False), data, weight_attr="cost")


@pytest.mark.one_environment
def test_one_call_is_enough_for_spawned_workers_and_importing_is_not():
    output = run_python(
        code="""
        import gc, torch
        from torch_geometric.data import Data
        from torch_geometric.loader import NeighborLoader
        from torch_geometric.sampler import NeighborSampler

        init = NeighborSampler.__init__
        import pyg_prefetch

        assert NeighborSampler.__init__ is init
        pyg_prefetch.patch_pyg()
        gc.collect()
        data = Data(edge_index=torch.tensor([[1, 2], [0, 0]]), num_nodes=3)
        data.edge_cost = torch.tensor([0.0, 1.0])
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        loader = NeighborLoader(data, [1], torch.tensor([0]), weight_attr="edge_cost", **options)
        print([batch.n_id.tolist() for batch in loader])
        """
    )
    assert output.strip() == "[[0, 2]]"
