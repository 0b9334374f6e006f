"""The columns of the integer tables through which Python and the kernels talk."""

# One row per edge type. COLPTR and ROW are addresses, as are TIMES and WEIGHTS unless they are 0.
RELATION_COLUMNS = 8
COLPTR, ROW, ROW_BYTES, NUM_EDGES, TIMES, WEIGHTS, SRC_TYPE, DST_TYPE = range(RELATION_COLUMNS)

# One row per segment. FIRST_LABEL is the batch-local id of its first node.
SEGMENT_COLUMNS = 7
NODE_TYPE, RELATION, FIRST_LABEL, NODE_START, NODE_END, EDGE_START, EDGE_END = range(
    SEGMENT_COLUMNS
)
