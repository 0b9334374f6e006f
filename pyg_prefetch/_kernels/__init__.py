"""Compiled loops: `device.py` is written in Triton, and the others in numba.

Importing a module here imports its compiler and may compile, so other folders import them on first
use. Only `columns.py` is plain Python.
"""
