"""Moves batches to the device: streams, host memory, and finding the tensors in a batch."""
