"""Joins many small graphs into batches, for PyG's `DataLoader`."""
