"""PyG's node and link loaders: their checks, seeds and keys, and the layout of a batch."""
