"""Reports, as plain data, what decides whether and how a loader takes the collate path.

Nothing here calls a data set of the user's own class.
"""

from typing import Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader.dataloader import Collater

from .. import _internals as internals
from .._dataloaders import first_overridden, has_state
from .._facts import CollateFacts
from .from_storage import innermost_dataset
from .schema import is_single_graph

# The methods through which an `InMemoryDataset` gives an item.
_ITEM_METHODS = ("get", "len", "indices", "__getitem__", "__len__")


def collate_facts(loader: object) -> CollateFacts | None:
    """Returns the facts about `loader`, or None if it is not PyG's `DataLoader`."""
    if not isinstance(loader, DataLoader):
        return None
    has_pyg_collater = isinstance(getattr(loader, "collate_fn", None), Collater)
    # PyG's class sets `follow_batch`, which shows it even if its `collate_fn` was replaced.
    if not (has_pyg_collater or "follow_batch" in vars(loader)):
        return None
    if customisation := _customisation_of(loader):
        return CollateFacts(customisation)

    dataset = innermost_dataset(loader.dataset)
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    items_from: Literal["storage", "list", "code"] = "code"
    graph_bytes = 0.0
    if type(dataset) in (list, tuple):
        items_from = "list"
        graph_bytes = _tensor_bytes(dataset[0]) if dataset else 0
    elif _gives_plain_slices(dataset):
        items_from = "storage"
        graph_bytes = _tensor_bytes(internals.joined_graphs(dataset)) / max(1, dataset.len())
    batch_bytes = graph_bytes * (batch_size or 32)
    return CollateFacts("", items_from, batch_size, batch_bytes)


def _customisation_of(loader: Any) -> str:
    """Says how a loader departs from the plain `DataLoader` over a map-style data set, or gives "".

    Any such departure rules out the collate path.
    """
    if method := first_overridden(loader, DataLoader, internals.TORCH_LOADER_METHODS):
        return f"{type(loader).__name__} overrides {method}"
    if has_state(loader):
        return f"{type(loader).__name__} has a state_dict of its own"
    if type(loader.collate_fn) is not Collater:
        return "the loader has its own collate_fn"
    if isinstance(loader.dataset, IterableDataset):
        return f"{type(loader.dataset).__name__} is an IterableDataset"
    if loader.batch_sampler is None:
        return "the loader has batch_size=None"
    if loader.num_workers and loader.worker_init_fn is not None:
        return "the loader has a worker_init_fn"
    return ""


def _gives_plain_slices(dataset: object) -> bool:
    """Whether a data set is an `InMemoryDataset` that runs no code of the user's for an item.

    Batches can then be cut straight from its stored tensors.
    """
    return (
        isinstance(dataset, InMemoryDataset)
        and dataset.transform is None
        and not first_overridden(dataset, InMemoryDataset, _ITEM_METHODS)
        and not hasattr(type(dataset), "__getitems__")
    )


def _tensor_bytes(graph: Any) -> int:
    """Returns the bytes in a graph's tensors, or 0 if it is not a graph.

    A batch's size is estimated from this, to decide whether it is worth joining on the pool.
    """
    if not is_single_graph(graph):
        return 0
    values = (value for store in graph.stores for value in internals.contents(store).values())
    return sum(value.numel() * value.itemsize for value in values if isinstance(value, Tensor))
