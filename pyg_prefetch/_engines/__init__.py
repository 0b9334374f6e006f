"""Where sampling runs: on the host, on the device, or in PyG's own back ends."""
