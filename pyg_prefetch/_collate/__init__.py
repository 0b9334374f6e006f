"""The collate path: the batches of PyG's `DataLoader`, made in a few calls per attribute.

PyG makes several Python calls for every attribute of every graph. Here a batch is made in two
parts. Selecting asks the user's objects all that there is to ask, and gives a `Selection`. Joining
copies that into a `Batch`, and may run on any thread. A batch that might come out differently from
PyG's is left to PyG.

Start with `stages.py`, which follows a batch from its indices to the end.
"""
