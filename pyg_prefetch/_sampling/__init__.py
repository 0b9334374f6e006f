"""Engines: seeds and a key in, ids out."""
