"""Turns the ids that were sampled into a batch of the user's own graph class."""
