"""A `label_nodes` with a race, to prove that test_program_order.py would catch one."""

import triton
import triton.language as tl

from pyg_prefetch._kernels.device import _winning_edges


@triton.jit
def label_nodes(
    sources, labels, nodes, marks, sums, nodes_mark, edges_mark, own_mark, BLOCK: tl.constexpr
):
    """Takes labels from a shared counter, so they follow the order in which the programs run."""
    source, nodes_before, wins = _winning_edges(
        sources, labels, marks, nodes_mark, edges_mark, own_mark, BLOCK
    )
    is_new, counter = wins.to(tl.int64), marks + own_mark + 3
    tl.atomic_max(counter, nodes_before)
    start = tl.atomic_add(counter, tl.sum(is_new, 0))
    label = start + tl.cumsum(is_new, 0) - is_new
    tl.store(nodes + label, source.to(tl.int64), wins)
    tl.store(labels + source, label.to(tl.int32), wins)
