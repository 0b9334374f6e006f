"""Reports, as plain data, what decides whether and how a loader takes the collate path."""

from typing import Any

from .._facts import CollateFacts
from .._source import Unsupported
from .collator import check_loader, estimate_batch_bytes, is_in_memory, is_pyg_dataloader


def collate_facts(loader: Any) -> CollateFacts | None:
    """Returns the facts about `loader`, or None if it is not PyG's `DataLoader`."""
    if not is_pyg_dataloader(loader):
        return None
    try:
        check_loader(loader)
    except Unsupported as reason:
        return CollateFacts(str(reason))
    return CollateFacts(
        items_from="list" if is_in_memory(loader.dataset) else "code",
        batch_size=getattr(loader.batch_sampler, "batch_size", None),
        estimated_batch_bytes=estimate_batch_bytes(loader),
    )
