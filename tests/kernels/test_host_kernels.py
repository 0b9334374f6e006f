"""The numba kernels: their notices, and the weighted draws that saved states rely on."""

import zlib

import pytest
import torch
from support import run_python
from torch_geometric.data import Data

from pyg_prefetch import NeighborLoader


@pytest.mark.one_environment
def test_each_compile_says_what_it_is_for_and_a_cached_one_says_nothing(tmp_path):
    code = """
        import contextlib, sys
        import torch_geometric  # what torch says about PyG's import is not ours
        with contextlib.redirect_stderr(sys.stdout):
            import pyg_prefetch._kernels.cache
    """
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(code=code, env=env).splitlines() == [
        "pyg_prefetch: compiling a kernel for choosing the rows of the feature cache",
        "pyg_prefetch: compiling a kernel for looking ids up in the feature cache",
    ]
    assert run_python(code=code, env=env) == ""


DEGREE = 5000
POSITIONS = torch.arange(DEGREE, dtype=torch.float64)
WEIGHTS = {
    "even": 1 + POSITIONS % 7,  # draws seldom repeat
    "skewed": torch.where(POSITIONS % 1000 == 1, 1e9, 1.0),  # they repeat, and a race follows
    "mostly zero": (POSITIONS % 50 == 0).double(),  # too few for the larger fan-outs
    "tied": torch.where(POSITIONS % 1000 == 1, 1.0, POSITIONS * 0 + 5e-324),  # infinite times
}
# The checksums of the picks of release 0.2.0, in their order, for each of FANOUTS.
FANOUTS = [10, 100, 190, 2000]
RELEASED_PICKS = {
    "even": [3009194208, 500645063, 2447135003, 3666816165],
    "skewed": [3349610179, 2960726077, 1632840598, 3684239272],
    "mostly zero": [3641973013, 2481171198, 2481171198, 3255765992],
    "tied": [1406822528, 583957792, 972187099, 585966507],
}


def weighted_picks(weights, fanout):
    edge_index = torch.stack([torch.arange(DEGREE), torch.zeros(DEGREE, dtype=torch.long)])
    star = Data(edge_index=edge_index, weight=weights, num_nodes=DEGREE)
    torch.manual_seed(0)
    (batch,) = NeighborLoader(star, [fanout], torch.tensor([0]), weight_attr="weight")
    return batch.e_id.tolist()


@pytest.mark.parametrize("name", WEIGHTS)
def test_weighted_picks_are_distinct_and_as_released(name):
    weights = WEIGHTS[name]
    for fanout, checksum in zip(FANOUTS, RELEASED_PICKS[name], strict=True):
        picks = weighted_picks(weights, fanout)
        assert len(picks) == len(set(picks)) == min(fanout, weights.count_nonzero())
        assert zlib.crc32(repr(picks).encode()) == checksum
