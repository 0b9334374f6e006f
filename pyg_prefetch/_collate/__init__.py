"""PyG's `DataLoader` over many small graphs: its batches, without a `Data` object per graph."""
