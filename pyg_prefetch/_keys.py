"""The keys under which a PyG graph keeps its stores and attributes."""

# A `HeteroData` has a store for each node type and each edge type. A `Data` has a single store,
# which holds its one node type and its one edge type, and whose key is None.
StoreKey = str | tuple[str, str, str] | None
NodeType = StoreKey
EdgeType = StoreKey

# The place of one attribute in a graph or a batch: the key of its store, and its name.
Slot = tuple[StoreKey, str]


def end_types(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    """The node types of an edge type's sources and of its targets."""
    if edge_type is None:
        return None, None
    return edge_type[0], edge_type[-1]


def are_twins(edge_type: EdgeType, other: EdgeType) -> bool:
    """Whether `ToUndirected` would give one of the two types as the reverse of the other."""
    if edge_type is None or other is None or (edge_type[0], edge_type[2]) != (other[2], other[0]):
        return False
    return edge_type[1] == f"rev_{other[1]}" or other[1] == f"rev_{edge_type[1]}"


def of_type(key: StoreKey) -> str:
    """The words that name a node or edge type in a message. A `Data` needs none."""
    return "" if key is None else f" of type {key!r}"


def slot_name(slot: Slot) -> str:
    """The words that name an attribute in a message."""
    key, name = slot
    return repr(name) if key is None else f"{name!r} of {key!r}"
