"""Names the columns of the two integer tables that Python and the sampling kernel share."""

# The table of relations has a row for each edge type.
RELATION_COLUMNS = 8
COLPTR = 0  # the address of its CSC column pointers
ROW = 1  # the address of its edges' source nodes
ROW_BYTES = 2  # the size of one of those: 4 or 8
NUM_EDGES = 3
TIMES = 4  # the address of its edges' times, or 0
WEIGHTS = 5  # the address of its weights and their running sums (see `sort.py`), or 0
SRC_TYPE = 6  # the number of its source node type
DST_TYPE = 7  # the number of its target node type

# The table of segments has a row for the seeds of each node type, and then one for what each hop
# finds through each edge type.
SEGMENT_COLUMNS = 7
NODE_TYPE = 0  # the number of its nodes' type
RELATION = 1  # its row in the table of relations
FIRST_LABEL = 2  # the batch-local id of its first node
NODE_START, NODE_END = 3, 4  # where its nodes lie in the scratch arrays
EDGE_START, EDGE_END = 5, 6  # where its edges lie in the scratch arrays
