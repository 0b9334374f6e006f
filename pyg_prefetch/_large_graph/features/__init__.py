"""Reads the rows of a graph's attributes by id."""
