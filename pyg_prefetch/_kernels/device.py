"""The device engine's sampling and gathering, in Triton. The draws are those of the host's kernels.

A segment is the nodes that one hop has added through one edge type, or the seeds of one type.
An expansion takes one segment of the frontier through one edge type, in four launches:
`count_edges`, `choose_edges`, `count_nodes` and `label_nodes`. Each counting kernel leaves a total
per program. The kernel after it adds up the totals of earlier programs to find its place in the
output, so the programs of a launch may run in any order.

No launch needs a size from the host. Sizes live in the array `marks`, and an argument that ends in
`_mark` is a position in it. An expansion owns four entries from `own_mark` on: its RNG seed, the
number of edges that it wanted, and the numbers of edges and of nodes in the batch after it.

A node's label is its id within the batch. `labels` maps a node to that, or holds UNSEEN. Each
edge bids for its source by writing the number of nodes so far plus its own position, and the
lowest bid wins. New nodes are then labelled in the order of their winning edges, as on the host.

The arguments have no annotations because Triton reads those as types to convert to.
"""

import triton
import triton.language as tl

UNSEEN = tl.constexpr(2**31 - 1)
RNG_INCREMENT = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _nth_random_below(rng_seed, draw, bound):
    """Returns SplitMix64's draw number `draw`, counted from 1, as an integer below `bound`."""
    z = rng_seed + draw.to(tl.uint64) * tl.full((), RNG_INCREMENT, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    z = z ^ (z >> 31)
    n = tl.maximum(bound, 1).to(tl.uint64)
    return tl.where(n < 65536, ((z >> 16) * n) >> 48, z % n).to(tl.int64)


@triton.jit
def _sum_before(sums, program):
    """Adds up the totals that the programs before `program` have in `sums`."""
    total = tl.zeros((1024,), tl.int64)
    start = 0
    while start < program:
        i = start + tl.arange(0, 1024)
        total += tl.load(sums + i, i < program, 0)
        start += 1024
    return tl.sum(total, 0)


@triton.jit
def _read_frontier(colptr, nodes, label, end, FANOUT: tl.constexpr, REPLACE: tl.constexpr):
    """Looks up the frontier's nodes whose labels are in `label` and below `end`.

    Returns for each its first edge, its degree, how many edges it takes, how many random numbers
    that needs, and whether it scans all its edges, which the host does for a large fan-out.
    """
    live = label < end
    node = tl.load(nodes + label, live, 0)
    first = tl.load(colptr + node, live, 0)
    degree = tl.load(colptr + node + 1, live, 0) - first
    scans = degree < 0  # all false
    if FANOUT < 0:
        count = degree
        draws = degree * 0
    elif REPLACE:
        count = tl.where(degree > 0, FANOUT, 0).to(tl.int64)
        draws = count
    else:
        count = tl.minimum(degree, FANOUT)
        scans = (degree > count) & (degree > 64) & (count * count >= 16 * degree)
        draws = tl.where(scans, degree, tl.where(degree > count, count, 0))
    return first, degree, count, draws, scans


@triton.jit(do_not_specialize=["count_mark"])
def label_seeds(seeds, nodes, labels, marks, count_mark, BLOCK: tl.constexpr):
    """Copies the seeds to the start of `nodes`, and labels each with its position."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < tl.load(marks + count_mark)
    node = tl.load(seeds + i, live, 0)
    tl.store(nodes + i, node, live)
    tl.atomic_min(labels + node, i, live, sem="relaxed")  # a repeated seed keeps its first label


@triton.jit(do_not_specialize=["begin_mark", "end_mark"])
def count_edges(
    colptr, nodes, marks, edge_sums, draw_sums, begin_mark, end_mark,
    FANOUT: tl.constexpr, REPLACE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Totals the edges that each program's frontier nodes take, and the random numbers they draw.

    The frontier is the part of `nodes` between the sizes at `begin_mark` and `end_mark`.
    """
    program = tl.program_id(0)
    label = tl.load(marks + begin_mark) + program * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(marks + end_mark)
    _, _, count, draws, _ = _read_frontier(colptr, nodes, label, end, FANOUT, REPLACE)
    tl.store(edge_sums + program, tl.sum(count, 0))
    tl.store(draw_sums + program, tl.sum(draws, 0))


@triton.jit(
    do_not_specialize=["begin_mark", "end_mark", "nodes_mark", "edges_mark", "own_mark", "room"]
)
def choose_edges(
    colptr, row, nodes, labels, marks, edge_sums, draw_sums, picks, sources, targets,
    begin_mark, end_mark, nodes_mark, edges_mark, own_mark, room,
    FANOUT: tl.constexpr, REPLACE: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Picks the frontier's edges, at most `room` of them, and has each bid for its source.

    Appends each edge's position in the graph to `picks`, its source's id to `sources`, and its
    target's label to `targets`. `nodes_mark` and `edges_mark` give the batch's sizes so far. A
    program works on a tile with BLOCK frontier nodes, and WIDTH edges for each.
    """
    program = tl.program_id(0)
    label = tl.load(marks + begin_mark) + program * BLOCK + tl.arange(0, BLOCK)
    first, degree, count, draws, scans = _read_frontier(
        colptr, nodes, label, tl.load(marks + end_mark), FANOUT, REPLACE
    )
    rng_seed = tl.load(marks + own_mark).to(tl.uint64, bitcast=True)
    nodes_before, edges_before = tl.load(marks + nodes_mark), tl.load(marks + edges_mark)
    offset = _sum_before(edge_sums, program)
    if program == tl.num_programs(0) - 1:
        wanted = offset + tl.sum(count, 0)
        tl.store(marks + own_mark + 1, wanted)
        tl.store(marks + own_mark + 2, edges_before + tl.minimum(wanted, room))
    first_position = offset + tl.cumsum(count, 0) - count
    drawn = _sum_before(draw_sums, program) + tl.cumsum(draws, 0) - draws

    # `chosen` counts from each node's first edge. It starts as all of them, in order.
    column = tl.arange(0, WIDTH)[None, :].to(tl.int64) + tl.zeros((BLOCK, 1), tl.int64)
    chosen = column
    if FANOUT > 0:
        if REPLACE:
            chosen = _nth_random_below(rng_seed, drawn[:, None] + column + 1, degree[:, None])
        else:
            for j in range(FANOUT):  # Floyd's algorithm
                last = degree - count + j
                pick = _nth_random_below(rng_seed, drawn + j + 1, last + 1)
                repeated = tl.max(((chosen == pick[:, None]) & (column < j)).to(tl.int32), 1)
                pick = tl.where(repeated > 0, last, pick)
                chosen = tl.where((column == j) & (degree > count)[:, None], pick[:, None], chosen)
            if FANOUT > 32:  # selection sampling, for the nodes that scan
                taken, k, most = count * 0, 0, tl.max(tl.where(scans, degree, 0), 0)
                while k < most:
                    draw = _nth_random_below(rng_seed, drawn + k + 1, degree - k)
                    takes = scans & (k < degree) & (draw < count - taken)
                    chosen = tl.where(takes[:, None] & (column == taken[:, None]), k, chosen)
                    taken += takes.to(tl.int64)
                    k += 1

    done, longest = 0, tl.max(count, 0)
    while done < longest:  # more than one round only for fan-out -1
        position = first_position[:, None] + done + column
        live = (done + column < count[:, None]) & (position < room)
        edge = first[:, None] + done + chosen
        source = tl.load(row + edge, live, 0)
        tl.store(picks + edges_before + position, edge, live)
        tl.store(sources + edges_before + position, source, live)
        target = (label[:, None] + 0 * column).to(tl.int32)
        tl.store(targets + edges_before + position, target, live)
        bid = (nodes_before + position).to(tl.int32)
        tl.atomic_min(labels + source, bid, live, sem="relaxed")
        done += WIDTH


@triton.jit
def _winning_edges(sources, labels, marks, nodes_mark, edges_mark, own_mark, BLOCK: tl.constexpr):
    """Returns the sources of this program's edges, the nodes so far, and which edges' bids won."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    nodes_before, edges_before = tl.load(marks + nodes_mark), tl.load(marks + edges_mark)
    live = edges_before + position < tl.load(marks + own_mark + 2)
    source = tl.load(sources + edges_before + position, live, 0)
    wins = live & (tl.load(labels + source, live, 0) == nodes_before + position)
    return source, nodes_before, wins


@triton.jit(do_not_specialize=["nodes_mark", "edges_mark", "own_mark"])
def count_nodes(
    sources, labels, marks, sums, nodes_mark, edges_mark, own_mark, BLOCK: tl.constexpr
):
    """Totals the new nodes that each program's edges have found, one for each winning bid."""
    _, _, wins = _winning_edges(sources, labels, marks, nodes_mark, edges_mark, own_mark, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(wins.to(tl.int64), 0))


@triton.jit(do_not_specialize=["nodes_mark", "edges_mark", "own_mark"])
def label_nodes(
    sources, labels, nodes, marks, sums, nodes_mark, edges_mark, own_mark, BLOCK: tl.constexpr
):
    """Appends the new nodes to `nodes`, and replaces their winning bids by their labels.

    Other programs read `labels` meanwhile. That is safe because a label is at most the winning
    bid, so a losing edge finds a number below its own bid either way.
    """
    source, nodes_before, wins = _winning_edges(
        sources, labels, marks, nodes_mark, edges_mark, own_mark, BLOCK
    )
    program, is_new = tl.program_id(0), wins.to(tl.int64)
    start = nodes_before + _sum_before(sums, program)
    label = start + tl.cumsum(is_new, 0) - is_new
    tl.store(nodes + label, source.to(tl.int64), wins)
    tl.store(labels + source, label.to(tl.int32), wins)
    if program == tl.num_programs(0) - 1:
        tl.store(marks + own_mark + 3, start + tl.sum(is_new, 0))


@triton.jit(do_not_specialize=["count"])
def write_edges(
    picks, sources, targets, labels, edge_order, edge_index, e_id, count, BLOCK: tl.constexpr
):
    """Writes the batch's `edge_index` and `e_id` for one edge type, from the scratch arrays.

    `edge_order` maps an edge's position to its id, or is None if they are the same.
    """
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    source, edge = tl.load(sources + i, live, 0), tl.load(picks + i, live, 0)
    tl.store(edge_index + i, tl.load(labels + source, live, 0).to(tl.int64), live)
    tl.store(edge_index + count + i, tl.load(targets + i, live, 0).to(tl.int64), live)
    if edge_order is not None:
        edge = tl.load(edge_order + edge, live, 0).to(tl.int64)
    tl.store(e_id + i, edge, live)


@triton.jit(do_not_specialize=["count"])
def write_nodes(nodes, labels, n_id, count, BLOCK: tl.constexpr):
    """Writes the batch's `n_id` for one node type, and resets `labels` for the next batch."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    node = tl.load(nodes + i, live, 0)
    tl.store(n_id + i, node, live)
    tl.store(labels + node, UNSEEN, live)


@triton.jit(do_not_specialize=["count"])
def gather_rows(
    table, offsets, cache, cache_indices, ids, out, count,
    STRIDE: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies the rows of `table` with `count` given ids to `out`, with any number of programs.

    `table` may be pinned host memory. Its rows have WORDS words, and lie STRIDE words apart. If a
    row is not contiguous, `offsets` says where in it each word lies. With a `cache`,
    `cache_indices[id]` is the row of it to read instead, or -1. Those three are None where they do
    not apply.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK
    total = count.to(tl.int64) * WORDS
    while start < total:
        i = start + tl.arange(0, BLOCK)
        live = i < total
        node, word = tl.load(ids + i // WORDS, live, 0), i % WORDS
        if offsets is not None:
            address = table + node * STRIDE + tl.load(offsets + word, live, 0)
        else:
            address = table + node * STRIDE + word
        if cache_indices is not None:
            cache_index = tl.load(cache_indices + node, live, -1).to(tl.int64)
            address = tl.where(cache_index >= 0, cache + cache_index * WORDS + word, address)
        tl.store(out + i, tl.load(address, live), live)
        start += tl.num_programs(0) * BLOCK
