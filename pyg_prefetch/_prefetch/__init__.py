"""Keeps batches under way and moves them to a device. It knows nothing of how they are made."""
