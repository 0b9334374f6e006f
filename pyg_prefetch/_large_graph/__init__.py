"""Samples batches from one large graph."""
