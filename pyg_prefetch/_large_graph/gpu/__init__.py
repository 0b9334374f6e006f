"""Samples neighbours and gathers their features on the GPU."""
