"""Draws the order of an epoch's batches, and saves and restores the position in it."""
