"""Reads a map-style data set."""

from typing import Any


def read_items(dataset: Any, indices: Any) -> Any:
    """The items at `indices`, read once each and in order, as torch's `DataLoader` reads them."""
    read_many = getattr(dataset, "__getitems__", None)
    if read_many:
        return read_many(indices)
    return [dataset[index] for index in indices]
