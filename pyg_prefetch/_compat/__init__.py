"""Adapts the package to torch, PyG, Lightning and Accelerate, and holds their quirks."""
