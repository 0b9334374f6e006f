"""Reads, checks and sorts the user's graph and seeds."""
