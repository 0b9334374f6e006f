"""Devices, streams, host memory, and the walk through a batch."""
