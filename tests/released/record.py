"""Records what the installed release stores: python record.py states|pickles FOLDER

The states need torchdata. Record the pickles with the oldest torch and PyG that are supported.
"""

import io
import lzma
import pickle
import sys
from pathlib import Path

import torch
from cases import LOADERS, MOMENTS, sequel, state_at, wrapped


def states():
    found = {}
    for name in LOADERS:
        found[name] = {"fresh": sequel(wrapped(name))}
        for moment in MOMENTS:
            state, resumed = state_at(wrapped(name), moment), wrapped(name)
            resumed.load_state_dict(state)
            found[name][moment] = state, sequel(resumed, moment == "cycling")
    return found


def pickles():
    options = {"depth": 2, "feature_cache": "1kB", "keep_on_host": "n_id"}
    loaders = {name: wrapped(name, **options) for name in ("node", "own-sampler", "hetero-link")}
    return {name: (pickle.dumps(loader), sequel(loader)) for name, loader in loaders.items()}


if __name__ == "__main__":
    what, folder = sys.argv[1:]
    file = io.BytesIO()
    torch.save({"states": states, "pickles": pickles}[what](), file)
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{what}.pt.xz").write_bytes(lzma.compress(file.getvalue()))
