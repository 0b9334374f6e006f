"""Reads the rows of an attribute by id, wherever they lie, and caches them on the device."""
