"""One of PyG's loaders that lacks its back end raises its own error, with our class in a note."""

import traceback

import pytest
import torch_geometric.typing
from support import Source, graph, hetero_graph
from torch_geometric import loader as pyg

from pyg_prefetch import PrefetchLoader

pytestmark = pytest.mark.skipif(
    torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE,
    reason="PyG has a back end",
)


def hints_in(error):
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return [line.partition(" from pyg_prefetch")[0] for line in lines if "instead" in line]


def error_of(function, *args):
    with pytest.raises(ImportError) as caught:
        function(*args)
    return caught.value


@pytest.mark.parametrize("name", ["NeighborLoader", "LinkNeighborLoader"])
@pytest.mark.parametrize("workers", [0, 1])
def test_loader_that_fails_at_its_first_batch(name, workers):
    loader = getattr(pyg, name)(graph(), [3], num_workers=workers)
    wrapped = PrefetchLoader(loader, fast_sampling=False)
    for error in (
        error_of(list, wrapped),
        error_of(list, PrefetchLoader(wrapped)),
        error_of(wrapped, [0]),
    ):
        assert type(error) is ImportError
        assert "requires either 'pyg-lib' or 'torch-sparse'" in str(error)
        assert hints_in(error) == [f"Import {name}"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GraphSAINTEdgeSampler", (graph(), 10)),
        ("ShaDowKHopSampler", (graph(), 2, 3)),
        ("HGTLoader", (hetero_graph(), [3], "paper")),
        ("ClusterData", (graph(), 4)),
    ],
)
def test_loader_that_is_made_inside_the_wrapper(name, arguments):
    def make():
        return iter(getattr(pyg, name)(*arguments))

    def generate():
        yield from make()

    for source in (Source(make), Source(generate)):
        error = error_of(list, PrefetchLoader(source))
        assert str(error).startswith(str(error_of(make)))
        (hint,) = hints_in(error)
        assert name in hint


def test_what_we_do_not_replace_gets_no_hint():
    def legacy():
        yield from pyg.NeighborSampler(graph().edge_index, [3])

    def other():
        yield __import__("no_such_package")

    for generate in (legacy, other):
        assert hints_in(error_of(list, PrefetchLoader(Source(generate)))) == []
