"""Compiled loops: `device.py` is written in Triton, and the others in numba.

Importing a module here imports its compiler and may compile, so other folders import them on first
use. Only `columns.py` is plain Python.

An index is cast to `np.uint64` where speed matters: numba then skips its test for a negative one.
"""
