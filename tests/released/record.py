"""Records what the installed release stores.

    python -m released.record states|pickles|files RELEASE      (from the folder tests)

The states need torchdata. Record the others with the oldest torch and PyG that are supported.
"""

import io
import lzma
import pickle
import sys
import tempfile
from pathlib import Path

import torch
from released import cases, cases_0_2, cases_0_3

from pyg_prefetch import pack

CASES = {"0.1.0": cases, "0.2.0": cases_0_2, "0.3.0": cases_0_3}


def states(release):
    own, found = CASES[release], {}
    for name in own.LOADERS:
        found[name] = {"fresh": own.sequel(own.wrapped(name))}
        for moment in cases.MOMENTS:
            state, resumed = cases.state_at(own.wrapped(name), moment), own.wrapped(name)
            resumed.load_state_dict(state)
            found[name][moment] = state, own.sequel(resumed, moment == "cycling")
    return found


def pickles(release):
    own, options = CASES[release], {"depth": 2, "feature_cache": "1kB", "keep_on_host": "n_id"}
    if release == "0.1.0":
        names = ("node", "own-sampler", "hetero-link")
        loaders = {name: own.wrapped(name, **options) for name in names}
    else:
        names = [name for name in own.LOADERS if "40,000" not in name and "wide" not in name]
        loaders = {name: own.wrapped(name, **options) for name in names}
        loaders |= {f"{name}, bare": own.bare(name) for name in names if "padded" not in name}
        for loader in loaders.values():
            if getattr(loader, "persistent_workers", False):
                continue  # torch cannot pickle its workers
            next(iter(loader))  # so that the pickle has whatever an epoch leaves behind
    return {name: (pickle.dumps(loader), own.sequel(loader)) for name, loader in loaders.items()}


def files(release):
    """A saved `pack`, a pickled `ClusterData`, and the contents of a `save_dir`, by file name."""
    own = CASES[release]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(pack(own.molecules(), log=False), folder / "packed.pt")
        (folder / "parts.pickle").write_bytes(pickle.dumps(own.parts(name)))
        own.norms(name)
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


if __name__ == "__main__":
    what, release = sys.argv[1:]
    file = io.BytesIO()
    torch.save({"states": states, "pickles": pickles, "files": files}[what](release), file)
    folder = Path(__file__).parent / release
    folder.mkdir(exist_ok=True)
    (folder / f"{what}.pt.xz").write_bytes(lzma.compress(file.getvalue()))
