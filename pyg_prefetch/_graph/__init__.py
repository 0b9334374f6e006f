"""The graph path: the only package that knows the inside of PyG's loaders."""
