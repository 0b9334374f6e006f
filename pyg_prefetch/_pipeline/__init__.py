"""Runs batches through a list of stages: in order, with a bounded look-ahead, and closable.

Nothing in this folder imports torch.
"""
