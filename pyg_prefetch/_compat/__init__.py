"""What torch, PyG, the frameworks and earlier releases ask of us."""
