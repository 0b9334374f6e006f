"""Runs the steps of a plan in order, bounded and closable. Imports no torch."""
