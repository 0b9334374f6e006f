"""Names our class when one of PyG's fails for lack of pyg-lib or torch-sparse."""

import sys
import traceback

_GRAPH_SAINT = "GraphSAINTNodeSampler, GraphSAINTEdgeSampler or GraphSAINTRandomWalkSampler"

# The file of PyG's that a traceback goes through, a function in it if that matters, and our class
# that replaces them. The first row that fits is taken.
_REPLACEMENTS = (
    ("loader/graph_saint.py", "", _GRAPH_SAINT),
    ("loader/shadow.py", "", "ShaDowKHopSampler"),
    ("loader/hgt_loader.py", "", "HGTLoader"),
    ("loader/cluster.py", "", "ClusterData"),
    ("loader/link_neighbor_loader.py", "", "LinkNeighborLoader"),
    ("sampler/neighbor_sampler.py", "sample_from_edges", "LinkNeighborLoader"),
    ("sampler/neighbor_sampler.py", "", "NeighborLoader"),
)


def add_replacement_hint(error: BaseException) -> None:
    """Adds a note to `error` if one of PyG's loaders has raised it for lack of a back end."""
    if not isinstance(error, ImportError):
        return
    if "pyg-lib" not in str(error) and "torch-sparse" not in str(error):
        return
    # As text, since the error of a worker process has its traceback only in its message.
    report = "".join(traceback.format_exception(error)).replace("\\", "/")
    for file_name, function, replacement in _REPLACEMENTS:
        if f"torch_geometric/{file_name}" in report and f", in {function}" in report:
            hint = (
                f"Import {replacement} from pyg_prefetch instead. "
                "It takes the same arguments, and needs neither pyg-lib nor torch-sparse"
            )
            if hint not in report:  # a wrapper inside this one may have added it
                _add_note(error, hint)
            return


def _add_note(error: ImportError, note: str) -> None:
    """Has `note` printed with `error`. Python 3.10 has no notes, so it joins the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        error.msg = f"{error.msg}\n{note}"
