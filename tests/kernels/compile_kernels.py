"""Compiles each kind of launch for an A100 and an H100. The interpreter checks no types."""

import itertools
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from pyg_prefetch._large_graph.features.device import DeviceFeature, Placement
from pyg_prefetch._large_graph.features.feature import HostFeature
from pyg_prefetch._large_graph.gpu.engine import DeviceEngine
from pyg_prefetch._large_graph.gpu.structure import Structure
from pyg_prefetch._large_graph.graph.sample import SampleSpec, Seeds
from pyg_prefetch._large_graph.graph.topology import SortedGraph, Topology

done = set()


def compile_only(kernel, *args, grid, warmup, **options):
    given = list(zip(kernel.params, args, strict=True))
    fixed = {p.name: a for p, a in given if p.is_constexpr or a is None}
    kinds = {p.name: "constexpr" if p.name in fixed else mangle_type(a) for p, a in given}
    if (name := (kernel.__name__, repr(fixed), *kinds.values())) not in done:
        aligned = {(p.num,): [["tt.divisibility", 16]] for p, a in given if torch.is_tensor(a)}
        for generation in (80, 90):
            target = GPUTarget("cuda", generation, 32)
            triton.compile(ASTSource(kernel, kinds, fixed, aligned), target, options)
        done.add(name)


def unpinned(*args, pin_memory=False, zeros=torch.zeros, **options):
    return zeros(*args, **options)


JITFunction.run, torch.zeros, cpu = compile_only, unpinned, torch.device("cpu")
csc = {None: (torch.tensor([0, 1, 2]), torch.tensor([1, 0]))}
for fanouts, replace, orders in (([5, 40, -1], False, {}), ([5], True, {None: torch.arange(2)})):
    graph = Topology(SortedGraph({None: 2}, csc, orders, {}, {}, {}))
    spec = SampleSpec(np.array([fanouts]), replace, "directional", False)
    engine = DeviceEngine(Structure(graph, cpu, lambda t: t), spec, mock.Mock())
    started = engine.start(Seeds({None: torch.arange(2)}, 0, ()))
    started.workspace.outputs.fill_(1)  # as if something had been found
    engine.finish(started)

ids, cache_indices = torch.arange(2), torch.arange(2, dtype=torch.int32)
tables = torch.ones(2, 100), torch.ones(2, 6, dtype=torch.uint8)[:, ::2]
for table, is_cached in itertools.product(tables, (False, True)):
    cache = (table.contiguous(), cache_indices) if is_cached else (None, None)
    DeviceFeature(HostFeature("x", table), Placement.PINNED, mock.Mock(device=cpu)).gather(
        ids, *cache
    )
print(*sorted({name for name, *_ in done}))
