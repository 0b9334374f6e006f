"""Compiled loops. Each module but `columns` is imported on first use."""
