"""Neighbour sampling and row gathering in Triton. The draws are those of `sample.py`.

An *expansion* takes one frontier segment through one edge type, in four launches. No launch needs a
size from the host: sizes live in `marks`, and a launch is told which entries to read and to write.
`labels` maps a node to its batch-local id, or holds UNSEEN. New nodes get the host's labels because
each edge bids for its source with its own position, and the lowest bid wins.

The arguments have no annotations because Triton reads those as types to convert to.
"""

import triton
import triton.language as tl

UNSEEN = tl.constexpr(2**31 - 1)
GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _below(key, draw, bound):
    """SplitMix64's draw number `draw` (from 1), below `bound`. It needs no earlier draw."""
    z = key + draw.to(tl.uint64) * tl.full((), GOLDEN, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    z = z ^ (z >> 31)
    n = tl.maximum(bound, 1).to(tl.uint64)
    return tl.where(n < 65536, ((z >> 16) * n) >> 48, z % n).to(tl.int64)


@triton.jit
def _sum_before(sums, block):
    total = tl.zeros((1024,), tl.int64)
    start = 0
    while start < block:
        i = start + tl.arange(0, 1024)
        total += tl.load(sums + i, i < block, 0)
        start += 1024
    return tl.sum(total, 0)


@triton.jit
def _frontier(colptr, nodes, label, end, FANOUT: tl.constexpr, REPLACE: tl.constexpr):
    """Per node: its first edge, degree, edges to take, numbers drawn, and whether it is scanned."""
    live = label < end
    node = tl.load(nodes + label, live, 0)
    first = tl.load(colptr + node, live, 0)
    degree = tl.load(colptr + node + 1, live, 0) - first
    scans = degree < 0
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


@triton.jit(do_not_specialize=["mark"])
def label_seeds(seeds, nodes, labels, marks, mark, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < tl.load(marks + mark)
    node = tl.load(seeds + i, live, 0)
    tl.store(nodes + i, node, live)
    tl.atomic_min(labels + node, i, live, sem="relaxed")  # a repeated seed keeps its first label


@triton.jit(do_not_specialize=["begin", "end"])
def count_edges(
    colptr, nodes, marks, edge_sums, draw_sums, begin, end,
    FANOUT: tl.constexpr, REPLACE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    label = tl.load(marks + begin) + block * BLOCK + tl.arange(0, BLOCK)
    _, _, count, draws, _ = _frontier(colptr, nodes, label, tl.load(marks + end), FANOUT, REPLACE)
    tl.store(edge_sums + block, tl.sum(count, 0))
    tl.store(draw_sums + block, tl.sum(draws, 0))


@triton.jit(do_not_specialize=["begin", "end", "nodes_before", "edges_before", "own", "room"])
def choose_edges(
    colptr, row, nodes, labels, marks, edge_sums, draw_sums, picks, sources, targets,
    begin, end, nodes_before, edges_before, own, room,
    FANOUT: tl.constexpr, REPLACE: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Writes at most `room` edges. Each source bids for its label with the edge's position."""
    block = tl.program_id(0)
    label = tl.load(marks + begin) + block * BLOCK + tl.arange(0, BLOCK)
    first, degree, count, draws, scans = _frontier(
        colptr, nodes, label, tl.load(marks + end), FANOUT, REPLACE
    )
    key = tl.load(marks + own).to(tl.uint64, bitcast=True)
    known, base = tl.load(marks + nodes_before), tl.load(marks + edges_before)
    offset = _sum_before(edge_sums, block)
    if block == tl.num_programs(0) - 1:
        wanted = offset + tl.sum(count, 0)
        tl.store(marks + own + 1, wanted)
        tl.store(marks + own + 2, base + tl.minimum(wanted, room))
    at = offset + tl.cumsum(count, 0) - count
    drawn = _sum_before(draw_sums, block) + tl.cumsum(draws, 0) - draws

    column = tl.arange(0, WIDTH)[None, :].to(tl.int64) + tl.zeros((BLOCK, 1), tl.int64)
    chosen = column
    if FANOUT > 0:
        if REPLACE:
            chosen = _below(key, drawn[:, None] + column + 1, degree[:, None])
        else:
            for j in range(FANOUT):  # Floyd's algorithm
                last = degree - count + j
                pick = _below(key, drawn + j + 1, last + 1)
                repeated = tl.max(((chosen == pick[:, None]) & (column < j)).to(tl.int32), 1)
                pick = tl.where(repeated > 0, last, pick)
                chosen = tl.where((column == j) & (degree > count)[:, None], pick[:, None], chosen)
            if FANOUT > 32:  # selection sampling
                taken, k, most = count * 0, 0, tl.max(tl.where(scans, degree, 0), 0)
                while k < most:
                    draw = _below(key, drawn + k + 1, degree - k)
                    takes = scans & (k < degree) & (draw < count - taken)
                    chosen = tl.where(takes[:, None] & (column == taken[:, None]), k, chosen)
                    taken += takes.to(tl.int64)
                    k += 1

    done, longest = 0, tl.max(count, 0)
    while done < longest:  # more than one round only for fan-out -1
        position = at[:, None] + done + column
        live = (done + column < count[:, None]) & (position < room)
        edge = first[:, None] + done + chosen
        source = tl.load(row + edge, live, 0)
        tl.store(picks + base + position, edge, live)
        tl.store(sources + base + position, source, live)
        tl.store(targets + base + position, (label[:, None] + 0 * column).to(tl.int32), live)
        tl.atomic_min(labels + source, (known + position).to(tl.int32), live, sem="relaxed")
        done += WIDTH


@triton.jit
def _winners(sources, labels, marks, nodes_before, edges_before, own, BLOCK: tl.constexpr):
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    known, base = tl.load(marks + nodes_before), tl.load(marks + edges_before)
    live = base + position < tl.load(marks + own + 2)
    source = tl.load(sources + base + position, live, 0)
    return source, known, (live & (tl.load(labels + source, live, 0) == known + position))


@triton.jit(do_not_specialize=["nodes_before", "edges_before", "own"])
def count_nodes(sources, labels, marks, sums, nodes_before, edges_before, own, BLOCK: tl.constexpr):
    _, _, wins = _winners(sources, labels, marks, nodes_before, edges_before, own, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(wins.to(tl.int64), 0))


@triton.jit(do_not_specialize=["nodes_before", "edges_before", "own"])
def label_nodes(
    sources, labels, nodes, marks, sums, nodes_before, edges_before, own, BLOCK: tl.constexpr
):
    """A label is at most the winning bid, so a loser that reads it early or late still loses."""
    source, known, wins = _winners(sources, labels, marks, nodes_before, edges_before, own, BLOCK)
    block, new = tl.program_id(0), wins.to(tl.int64)
    start = known + _sum_before(sums, block)
    label = start + tl.cumsum(new, 0) - new
    tl.store(nodes + label, source.to(tl.int64), wins)
    tl.store(labels + source, label.to(tl.int32), wins)
    if block == tl.num_programs(0) - 1:
        tl.store(marks + own + 3, start + tl.sum(new, 0))


@triton.jit(do_not_specialize=["count"])
def write_edges(
    picks, sources, targets, labels, perm, edge_index, e_id, count, BLOCK: tl.constexpr
):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    source, edge = tl.load(sources + i, live, 0), tl.load(picks + i, live, 0)
    tl.store(edge_index + i, tl.load(labels + source, live, 0).to(tl.int64), live)
    tl.store(edge_index + count + i, tl.load(targets + i, live, 0).to(tl.int64), live)
    if perm is not None:
        edge = tl.load(perm + edge, live, 0).to(tl.int64)
    tl.store(e_id + i, edge, live)


@triton.jit(do_not_specialize=["count"])
def write_nodes(nodes, labels, n_id, count, BLOCK: tl.constexpr):
    """Also leaves `labels` ready for the next batch."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < count
    node = tl.load(nodes + i, live, 0)
    tl.store(n_id + i, node, live)
    tl.store(labels + node, UNSEEN, live)


@triton.jit(do_not_specialize=["count"])
def gather_rows(
    table, offsets, cache, slots, ids, out, count,
    STRIDE: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`table` may be pinned host memory. Any grid will do.

    `offsets` says where each word lies in a row with gaps. `slots[id]` is a row of `cache`, or -1.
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
        if slots is not None:
            slot = tl.load(slots + node, live, -1).to(tl.int64)
            address = tl.where(slot >= 0, cache + slot * WORDS + word, address)
        tl.store(out + i, tl.load(address, live), live)
        start += tl.num_programs(0) * BLOCK
