"""Keeps the wrapper's `transform` from editing the values that belong to the graph as a whole."""

from functools import partial

from .._prefetch.cloning import clone_batch
from .._prefetch.transfer import Transfer
from .assembler import Draft
from .graph.attribute import is_kept


def clone_constants(transfer: Transfer, draft: Draft) -> Draft:
    """Gives a gathered draft its own copy of each such value that moving it would not copy."""
    layout = draft.layout
    for slot, value in layout.constants.items():
        stays_on_host = transfer.device.type == "cpu" or is_kept(slot, transfer.keep)
        if stays_on_host and draft.fields[slot] is value:
            draft.late[slot] = value.clone
    for slot, value in layout.late_constants.items():
        if slot not in draft.fields:
            draft.late[slot] = partial(clone_batch, value)
    return draft
